//! The report of `status`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Tally;
use crate::policy::printable;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub tally: Tally,
    pub interfaces: Vec<Guarded>,
    /// Rises with every policy that is loaded.
    pub policy_version: u32,
    pub shadow: bool,
    /// Whether a daemon is running. Limits hold either way.
    pub daemon: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guarded {
    pub name: String,
    /// `native` or `generic`.
    pub mode: String,
    /// False while the interface is gone.
    pub attached: bool,
}

impl fmt::Display for Guarded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = printable(&self.name);
        if self.attached {
            write!(f, "{name} ({} XDP)", self.mode)
        } else {
            write!(f, "{name} (gone)")
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let interfaces: Vec<_> = self.interfaces.iter().map(Guarded::to_string).collect();
        let doing = if self.shadow { "in shadow, dropping nothing," } else { "enforced" };
        writeln!(f, "Policy version {} {doing} on {}", self.policy_version, interfaces.join(", "))?;
        if !self.daemon {
            writeln!(f, "No daemon is running; the policy holds without one")?;
        }
        self.tally.fmt(f)
    }
}
