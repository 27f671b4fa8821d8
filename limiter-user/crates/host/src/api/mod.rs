//! The control socket: one request and one answer per connection, each a line of JSON.

mod caller;
mod client;
mod server;

use std::{path::PathBuf, time::Duration};

pub use caller::Caller;
pub use client::{Client, Unanswered};
use limiter_engine::report::Probe;
use limiter_policy::{Prefix, RuleName};
use serde::{Deserialize, Serialize};
pub use server::Server;

pub const DEFAULT_SOCKET: &str = "/run/limiter/control.sock";
/// Why a daemon that judges only requests cannot do what was asked.
pub const NO_INTERFACE: &str = "this is about packets, and the daemon guards no interface";
/// Why a daemon has not made a change. The command line then makes it some other way.
pub const STOPPING: &str = "the daemon is stopping";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    /// Open to whoever can reach the socket.
    Query(Query),
    /// For root alone.
    Change {
        change: Change,
        caller: Caller,
        /// The instance that is meant, if the caller named one by its pins.
        pin_dir: Option<PathBuf>,
    },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Query {
    Status,
    /// Answered once the traffic has been watched for this long, a second at most.
    Traffic {
        span: Duration,
    },
    Bans,
    Buckets(Selection),
    Explain(Probe),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    Reload(Reload),
    Confirm,
    Ban {
        prefixes: Vec<Prefix>,
        /// `None` for good.
        time: Option<Duration>,
        reason: Option<String>,
        force: bool,
    },
    Unban {
        prefixes: Vec<Prefix>,
    },
    Disable {
        rule: Option<RuleName>,
    },
    Enable {
        rule: Option<RuleName>,
    },
    Detach,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Reload {
    /// Another file than the daemon's own.
    pub policy: Option<PathBuf>,
    pub previous: bool,
    pub dry_run: bool,
    pub force: bool,
    pub confirm_within: Option<Duration>,
}

/// Which buckets to list.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Selection {
    pub rule: Option<RuleName>,
    pub address: Option<Prefix>,
    pub limit: u32,
}

/// A report, or what went wrong.
pub type Answer = Result<serde_json::Value, String>;
