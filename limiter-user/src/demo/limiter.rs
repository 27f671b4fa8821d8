//! The limiter as an operator runs it: this same binary, started with `run` and asked for `status`.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::lab::{Bpffs, End, Namespace, Process, output_of};

const PATIENCE: Duration = Duration::from_secs(60);

/// A daemon that shares nothing with any other on the machine, and leaves nothing behind.
pub struct Limiter {
    // Fields drop in order: the daemon goes before the places it writes to.
    daemon: Process,
    home: Home,
}

/// The packets that a limiter has kept from the host since it started.
#[derive(Clone, Copy, Default, Deserialize, Serialize)]
pub struct Stopped {
    #[serde(rename(serialize = "dropped_in_xdp"))]
    pub dropped: u64,
    #[serde(default)]
    pub challenged: u64,
}

struct Home {
    namespace: Namespace,
    pins: Bpffs,
    files: TempDir,
}

impl Limiter {
    /// Returns once `policy` is enforced on `devices`, which share a namespace, in native XDP.
    pub fn start(devices: &[&End], policy: &str) -> Result<Self> {
        let files = TempDir::with_prefix("limiter-demo-")?;
        let (policy_file, log) = (files.path().join("policy.toml"), files.path().join("log"));
        fs::write(&policy_file, policy)?;
        let namespace = devices[0].namespace.clone();
        let home = Home { namespace, pins: Bpffs::mount()?, files };

        let mut run = home.command("run")?;
        run.args(devices.iter().flat_map(|device| ["--interface", &device.name]));
        run.args(["--xdp-mode", "native", "--policy"]);
        // In a process group of its own, Ctrl-C reaches it only by way of the demo.
        run.arg(policy_file).stderr(File::create(&log)?).process_group(0);
        let mut limiter = Self { daemon: Process::spawn(&mut run)?, home };

        let deadline = Instant::now() + PATIENCE;
        while !fs::read_to_string(&log)?.contains("enforcing") {
            if limiter.daemon.try_wait()?.is_some() {
                bail!("the limiter did not start:\n{}", fs::read_to_string(&log)?.trim());
            }
            ensure!(Instant::now() < deadline, "the limiter did not start in {PATIENCE:?}");
            thread::sleep(Duration::from_millis(10));
        }
        Ok(limiter)
    }

    pub fn stopped(&self) -> Result<Stopped> {
        let json = output_of(self.home.command("status")?.arg("--json"))?;
        serde_json::from_str(&json).context("cannot read the status")
    }
}

impl Home {
    fn command(&self, subcommand: &str) -> Result<Command> {
        let binary = env::current_exe().context("cannot find this program's own file")?;
        let mut command = self.namespace.command(binary);
        command
            .arg(subcommand)
            .env("LIMITER_SOCKET", self.files.path().join("socket"))
            .env("LIMITER_STATE_DIR", self.files.path().join("state"))
            .env("LIMITER_PIN_DIR", self.pins.path().join("limiter"));
        Ok(command)
    }
}
