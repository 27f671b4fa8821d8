//! The limiter as an operator runs it: this same binary, started with `run` and asked for `status`.

use std::{env, fs, process::Command};

use anyhow::{Context, Result};
use limiter_lab::{Bpffs, Daemon, End, Namespace, output_of};
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

/// A daemon that shares nothing with any other on the machine, and leaves nothing behind.
pub struct Limiter {
    // Fields drop in order: the daemon goes before the places it writes to.
    daemon: Daemon,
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
        let mut limiter = Self { daemon: Daemon::spawn(run.arg(policy_file), log)?, home };
        limiter.daemon.await_log("enforcing")?;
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
