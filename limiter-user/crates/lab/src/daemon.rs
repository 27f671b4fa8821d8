//! Runs a program in the background, and waits on its log.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};

use super::Process;

const TIMEOUT: Duration = Duration::from_secs(60);

pub struct Daemon {
    pub process: Process,
    name: String,
    log: PathBuf,
}

impl Daemon {
    pub fn spawn(command: &mut Command, log: PathBuf) -> Result<Self> {
        // The child gets its own process group, so that Ctrl-C stops it only through its owner.
        command.stderr(File::create(&log)?).process_group(0);
        let name = Path::new(command.get_program()).file_name().unwrap_or_default();
        Ok(Self { name: name.display().to_string(), process: Process::spawn(command)?, log })
    }

    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    pub fn await_log(&mut self, words: &str) -> Result<()> {
        self.wait_until(&format!("its log says {words:?}"), |daemon| daemon.log().contains(words))
    }

    /// Waits until `holds` is true. Fails with the log if the process ends first, or a minute
    /// passes.
    pub fn wait_until(&mut self, what: &str, mut holds: impl FnMut(&Self) -> bool) -> Result<()> {
        let deadline = Instant::now() + TIMEOUT;
        while !holds(self) {
            if self.process.try_wait()?.is_some() {
                bail!("{} ended before {what}:\n{}", self.name, self.log().trim());
            }
            ensure!(Instant::now() < deadline, "timed out waiting until {what}:\n{}", self.log());
            thread::sleep(Duration::from_millis(10));
        }
        Ok(())
    }
}
