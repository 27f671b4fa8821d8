//! A Redis server that keeps nothing on disk.

use std::fs;

use anyhow::Result;
use limiter_lab::{Namespace, Server};
use nix::sys::signal::Signal;
use tempfile::TempDir;

pub struct Redis(Server);

impl Redis {
    /// Its TCP address, on the loopback of the namespace that it was started in.
    pub const NEAR: &str = "redis://127.0.0.1:7379";

    /// `settings` are more lines for its configuration.
    pub fn start(host: &Namespace, settings: &str) -> Result<Self> {
        let files = TempDir::with_prefix("limiter-redis-")?;
        let socket = files.path().join("socket");
        let base = format!("bind 127.0.0.1\nport 7379\nunixsocket {}\nsave ''", socket.display());
        fs::write(files.path().join("redis.conf"), format!("{base}\nlogfile log\n{settings}\n"))?;
        Server::start(host.command("redis-server").arg("redis.conf"), files, "to accept").map(Self)
    }

    /// Returns a URL that works from any namespace.
    pub fn url(&self) -> String {
        format!("unix://{}", self.0.files.path().join("socket").display())
    }

    pub fn connection(&self) -> redis::Connection {
        redis::Client::open(self.url()).unwrap().get_connection().unwrap()
    }

    pub fn signal(&mut self, signal: Signal) {
        self.0.daemon.process.signal(signal).unwrap();
    }
}

impl Drop for Redis {
    /// Uses SIGKILL, because a server that was stopped with SIGSTOP would not act on SIGTERM.
    fn drop(&mut self) {
        let _ = self.0.daemon.process.signal(Signal::SIGKILL);
    }
}
