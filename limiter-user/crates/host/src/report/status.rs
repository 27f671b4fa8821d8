//! The report of `status`.

use std::fmt;

use limiter_engine::report::Tally;
use limiter_policy::printable;
use serde::{Deserialize, Serialize};

use super::{HostLease, HostLeases};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    #[serde(flatten)]
    pub tally: Tally,
    pub interfaces: Vec<Guarded>,
    /// Rises with every policy that is loaded.
    pub policy_version: u32,
    pub shadow: bool,
    /// Whether `disable` has turned all dropping off.
    pub disabled: bool,
    /// For a policy that awaits `confirm`, the seconds left. At zero it drops nothing.
    pub confirm_within: Option<f64>,
    /// Whether a daemon is running. Limits hold either way.
    pub daemon: bool,
    /// Only a daemon that judges requests counts them.
    #[serde(default)]
    pub requests: Option<super::RequestTally>,
    /// One for each fleet limit.
    #[serde(default)]
    pub leases: Vec<HostLease>,
    #[serde(default)]
    pub adaptive: Vec<super::AdaptiveRate>,
    #[serde(default)]
    pub before: Option<Successor>,
}

/// The XDP program that is handed the packets that pass.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Successor {
    pub name: String,
    pub id: u32,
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
        let mut interfaces: Vec<_> = self.interfaces.iter().map(Guarded::to_string).collect();
        let requests = self.requests.as_ref().filter(|_| self.daemon);
        interfaces.extend(requests.map(|_| "requests".into()));
        let doing = match self {
            Self { disabled: true, .. } => "is DISABLED, dropping nothing until `limiter enable`,",
            Self { confirm_within: Some(0.0), .. } => {
                "was not confirmed in time, and drops nothing,"
            }
            Self { shadow: true, .. } => "is in shadow, dropping nothing,",
            _ => "is enforced",
        };
        writeln!(f, "Policy version {} {doing} on {}", self.policy_version, interfaces.join(", "))?;
        if let Some(seconds) = self.confirm_within.filter(|&seconds| seconds > 0.0) {
            writeln!(f, "It goes back in {}s unless `limiter confirm` follows", seconds.ceil())?;
        }
        if !self.daemon {
            writeln!(f, "No daemon is running, and packets need none")?;
        }
        if let Some(Successor { name, id }) = &self.before {
            writeln!(
                f,
                "Packets that pass go on to the XDP program {} (id {id})",
                printable(name)
            )?;
        }
        self.adaptive.iter().try_for_each(|rate| writeln!(f, "{rate}"))?;
        match (&self.requests, requests) {
            (_, Some(requests)) if self.interfaces.is_empty() => return requests.fmt(f),
            (_, Some(requests)) => writeln!(f, "{requests}")?,
            (Some(_), None) => writeln!(f, "Request rules do, so no request is being judged")?,
            (None, None) => {}
        }
        self.tally.fmt(f)?;
        HostLeases(&self.leases).fmt(f)
    }
}
