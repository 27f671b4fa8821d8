//! The findings of `doctor`, as JSON and as text.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Good,
    /// The host lacks something that limiter or the policy needs.
    Lacking,
    /// The policy would drop traffic that it is not meant to drop.
    Unsafe,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// The name of the check. Scripts depend on it, so it must not change.
    pub(super) check: &'static str,
    pub health: Health,
    message: String,
    pub(super) remedy: Option<String>,
}

impl Finding {
    pub(super) fn good(check: &'static str, message: impl Into<String>) -> Self {
        Self { check, health: Health::Good, message: message.into(), remedy: None }
    }

    /// Reports something that works, but has a drawback that the operator should know about.
    pub(super) fn advice(
        check: &'static str,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { remedy: Some(remedy.into()), ..Self::good(check, message) }
    }

    pub(super) fn lacking(
        check: &'static str,
        message: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self { health: Health::Lacking, ..Self::advice(check, message, remedy) }
    }

    pub(super) fn harmful(check: &'static str, message: String, remedy: &str) -> Self {
        Self { health: Health::Unsafe, ..Self::advice(check, message, remedy) }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub(super) findings: Vec<Finding>,
}

impl Diagnosis {
    pub fn problems(&self) -> usize {
        self.findings.iter().filter(|finding| finding.health != Health::Good).count()
    }
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = |finding: &Finding| if finding.health == Health::Good { "ok" } else { "NO" };
        self.findings.iter().try_for_each(|finding| writeln!(f, "{}  {finding}", mark(finding)))
    }
}
