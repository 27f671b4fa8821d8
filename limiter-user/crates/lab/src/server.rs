//! Runs a real server in the foreground, from a temporary directory.

use std::process::{Command, Stdio};

use anyhow::Result;
use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::Daemon;

pub struct Server {
    // Fields drop in order: the process goes before its files.
    pub daemon: Daemon,
    pub files: TempDir,
}

impl Server {
    /// Runs `command` in `files`, and returns once its log says `ready`.
    pub fn start(command: &mut Command, files: TempDir, ready: &str) -> Result<Self> {
        command.current_dir(&files).stdout(Stdio::null());
        let mut server = Self { daemon: Daemon::spawn(command, files.path().join("log"))?, files };
        server.daemon.await_log(ready)?;
        Ok(server)
    }
}

impl Drop for Server {
    /// Sends SIGTERM before the process is killed, so that a server which has forked ends its
    /// children.
    fn drop(&mut self) {
        let _ = self.daemon.process.signal(Signal::SIGTERM);
        // The wait ends when the process does.
        let _ = self.daemon.wait_until("it has ended", |_| false);
    }
}
