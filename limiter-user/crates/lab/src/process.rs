//! Runs child processes that do not outlive their owner.

use std::env;
use std::io::{self, ErrorKind};
use std::ops::{Deref, DerefMut};
use std::process::{Child, Command};

use anyhow::{Context, Error, Result, anyhow, ensure};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::Pid;

/// A child that is killed and reaped on drop.
#[derive(Debug)]
pub struct Process(Child);

impl Process {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        command.spawn().map(Self).map_err(|error| cannot_start(command, error))
    }

    /// Sends a signal. After SIGSTOP it waits until every thread has stopped, which may take a
    /// while on a busy machine.
    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        // Once the child is reaped, its id may belong to another process.
        ensure!(self.try_wait()?.is_none(), "cannot send {signal}: the process has ended");
        let id = Pid::from_raw(self.id().try_into()?);
        kill(id, signal).with_context(|| format!("cannot send {signal}"))?;
        if signal == Signal::SIGSTOP {
            let halted = WaitPidFlag::WSTOPPED | WaitPidFlag::WEXITED;
            waitid(Id::Pid(id), halted | WaitPidFlag::WNOWAIT)?;
        }
        Ok(())
    }
}

impl Deref for Process {
    type Target = Child;

    fn deref(&self) -> &Child {
        &self.0
    }
}

impl DerefMut for Process {
    fn deref_mut(&mut self) -> &mut Child {
        &mut self.0
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.kill();
        let _ = self.wait();
    }
}

/// Runs `command` to its end and returns its stdout, or an error that holds its stderr.
pub fn output_of(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| cannot_start(command, error))?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed: {}", stderr.trim());
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

pub fn is_installed(program: &str) -> bool {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).any(|directory| directory.join(program).is_file())
}

fn cannot_start(command: &Command, error: io::Error) -> Error {
    let program = command.get_program().display().to_string();
    match (error.kind(), program.as_str()) {
        (ErrorKind::NotFound, "ip") => anyhow!("`ip` is not on PATH: install iproute2"),
        (ErrorKind::NotFound, _) => anyhow!("`{program}` is not installed, or not on PATH"),
        _ => Error::new(error).context(format!("cannot start `{program}`")),
    }
}
