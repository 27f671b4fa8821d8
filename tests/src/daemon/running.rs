//! A running command, and its outcome once it has exited.

use std::{
    fs::{self, File},
    path::PathBuf,
    process::{Command, ExitStatus},
};

use limiter_lab::Process;
use nix::sys::signal::Signal;
use serde_json::Value;

use super::wait_until;

/// A command that has been started, and is killed on drop.
pub struct Running {
    process: Process,
    stdout: PathBuf,
    stderr: PathBuf,
}

impl Running {
    pub(super) fn spawn(command: &mut Command, stdout: PathBuf, stderr: PathBuf) -> Self {
        command.stdout(File::create(&stdout).unwrap()).stderr(File::create(&stderr).unwrap());
        Self { process: Process::spawn(command).unwrap(), stdout, stderr }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn is_alive(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    /// Returns what the command has printed so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stdout).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.stderr).unwrap()).into_owned()
    }

    #[track_caller]
    pub fn signal(&mut self, signal: Signal) {
        self.process.signal(signal).unwrap();
    }

    #[track_caller]
    pub fn await_log(&self, words: &str) {
        wait_until(&format!("the log says {words:?}"), || self.stderr().contains(words));
    }

    /// Returns a daemon once its policy is in force.
    #[track_caller]
    pub fn enforcing(self) -> Self {
        self.ready("enforcing")
    }

    /// Returns a daemon once it answers proxies.
    #[track_caller]
    pub fn serving(self) -> Self {
        self.ready("answering proxies")
    }

    #[track_caller]
    fn ready(mut self, words: &str) -> Self {
        wait_until(&format!("the daemon is {words}"), || {
            assert!(self.is_alive(), "the daemon ended:\n{}", self.stderr());
            self.stderr().contains(words)
        });
        self
    }

    #[track_caller]
    pub fn stop(mut self, signal: Signal) -> Outcome {
        self.signal(signal);
        self.wait()
    }

    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        wait_until("the command ends", || !self.is_alive());
        let status = self.process.wait().unwrap();
        Outcome { status, stdout: self.stdout(), stderr: self.stderr() }
    }
}

/// How a command ended.
#[derive(Debug)]
pub struct Outcome {
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Asserts that the command succeeded, and returns its stdout.
    #[track_caller]
    pub fn success(self) -> String {
        assert!(self.status.success(), "{}:\n{}{}", self.status, self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    pub fn json(self) -> Value {
        let text = self.success();
        serde_json::from_str(&text).unwrap_or_else(|error| panic!("{error} in:\n{text}"))
    }

    /// Asserts that the command exited with status 1 and an empty stdout, and returns its stderr.
    #[track_caller]
    pub fn failure(self) -> String {
        assert_eq!((self.status.code(), &*self.stdout), (Some(1), ""), "{}", self.stderr);
        self.stderr
    }
}
