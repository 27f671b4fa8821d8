//! The control socket: one request and one answer per connection, each a line of JSON.

mod client;
mod server;

pub use client::Client;
use serde::{Deserialize, Serialize};
pub use server::{Call, Server};

pub const DEFAULT_SOCKET: &str = "/run/limiter/control.sock";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Request {
    Detach,
}

/// A report, or what went wrong.
pub type Answer = Result<serde_json::Value, String>;
