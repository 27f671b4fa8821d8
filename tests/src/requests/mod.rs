//! The request endpoint with what stands around it: a client, nginx and Redis.

mod client;
mod proxy;
mod redis;

pub use client::{Client, Reply};
pub use proxy::{BACKEND, GUARDED, Proxy, UNGUARDED};
pub use redis::Redis;
use serde_json::Value;

use crate::daemon::{Instance, Running};

/// On the loopback of an instance's own namespace.
pub const ENDPOINT: &str = "127.0.0.1:9470";

impl Instance {
    /// Starts the daemon on no interface, and returns once it answers proxies.
    #[track_caller]
    pub fn serve(&self, policy: &str, arguments: &str) -> Running {
        self.write("policy.toml", policy);
        self.spawn(&format!("run --policy policy.toml --requests {ENDPOINT} {arguments}")).serving()
    }

    /// A connection from the host to one of its own servers.
    pub fn connect(&self, server: &str) -> Client {
        Client::connect(&self.wire.host.namespace, server).unwrap()
    }

    /// What `status --json` says of requests.
    #[track_caller]
    pub fn requests(&self) -> Value {
        self.status().0["requests"].take()
    }
}
