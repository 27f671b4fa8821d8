//! The report of `doctor`.

use std::fmt;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Health {
    Good,
    /// Something will not work.
    Lacking,
    /// The policy would drop traffic that it does not mean.
    Unsafe,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// Stable, for scripts.
    pub check: &'static str,
    pub health: Health,
    pub message: String,
    pub remedy: Option<String>,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)?;
        self.remedy.iter().try_for_each(|remedy| write!(f, "; {remedy}"))
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Diagnosis {
    pub findings: Vec<Finding>,
}

impl fmt::Display for Diagnosis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mark = |finding: &Finding| if finding.health == Health::Good { "ok" } else { "NO" };
        self.findings.iter().try_for_each(|finding| writeln!(f, "{}  {finding}", mark(finding)))
    }
}
