//! A real server, run in the foreground from a directory of its own.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::Process;

const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

pub struct Server {
    // Fields drop in order: the process goes before its files.
    pub process: Process,
    pub files: TempDir,
}

impl Server {
    /// Runs `command` in `files`, and returns once its log says `ready`.
    pub fn start(command: &mut Command, files: TempDir, ready: &str) -> Result<Self> {
        let log = files.path().join("log");
        command.current_dir(&files).stdout(Stdio::null()).stderr(File::create(&log)?);
        // In a process group of its own, Ctrl-C reaches it only by way of its owner.
        let mut server = Self { process: Process::spawn(command.process_group(0))?, files };

        let deadline = Instant::now() + PATIENCE;
        while !fs::read_to_string(&log)?.contains(ready) {
            ensure!(
                server.process.try_wait()?.is_none() && Instant::now() < deadline,
                "{} did not start:\n{}",
                command.get_program().display(),
                fs::read_to_string(&log)?.trim()
            );
            thread::sleep(POLL);
        }
        Ok(server)
    }
}

impl Drop for Server {
    /// Asks first, so that a server which has forked ends its children.
    fn drop(&mut self) {
        let _ = self.process.signal(Signal::SIGTERM);
        let deadline = Instant::now() + PATIENCE;
        while matches!(self.process.try_wait(), Ok(None)) && Instant::now() < deadline {
            thread::sleep(POLL);
        }
    }
}
