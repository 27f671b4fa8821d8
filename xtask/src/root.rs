//! Becoming root: only for apt and for what has been built, never to build, and never unannounced.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{self, Run};

/// What the built programs read from their environment, which sudo would clear.
const KEPT: &str = "CARGO_MANIFEST_DIR,LIMITER_NEWER_ETCD,LIMITER_RELEASED,\
    NO_COLOR,RUST_BACKTRACE,RUST_LOG,RUST_TEST_THREADS";

/// `env` as root: its arguments are any variables to set, then the program.
pub fn env(purpose: &str) -> Result<Command> {
    if !needs_sudo(purpose)? {
        return Ok(Command::new("env"));
    }
    let mut sudo = Command::new("sudo");
    sudo.arg("env");
    Ok(sudo)
}

/// A cargo command that builds as the user, and runs `what` it built as root.
pub fn cargo(subcommand: &str, what: &str) -> Result<Command> {
    let mut cargo = shell::cargo(subcommand);
    cargo.env("PATH", env::join_paths(shell::search_path())?);
    // In a mount namespace of its own, not even a program that is killed leaves a bpffs behind.
    let mut runner = vec!["unshare".to_owned(), "--mount".into()];
    if needs_sudo(&format!("run {what} (loading BPF and making network namespaces)"))? {
        runner.splice(..0, ["sudo".into(), format!("--preserve-env={KEPT}")]);
    }
    cargo.args(["--config", &format!("target.'cfg(all())'.runner = {runner:?}")]);
    Ok(cargo)
}

fn needs_sudo(purpose: &str) -> Result<bool> {
    if Command::new("id").arg("-u").read()? == "0" {
        return Ok(false);
    }
    ensure!(
        shell::is_installed("sudo"),
        "it takes root to {purpose}: install sudo, or run this as root"
    );
    eprintln!("xtask: using sudo to {purpose}");
    Ok(true)
}
