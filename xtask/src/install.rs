//! Installs the last commit as someone with no checkout would, for the tests to run.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{self, Command};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, cargo, find, git, target_dir, top};

/// Installs into `debug/installed` under the target directory.
pub fn from_git() -> Result<()> {
    let outside = env::temp_dir().join(format!("limiter-install-{}", process::id()));
    fs::create_dir(&outside)?;
    let outcome = without_tools(&outside).and_then(|()| install(&outside)?.run());
    fs::remove_dir_all(outside)?;
    // Cargo would take the commit's XDP program, which was built there, for the working tree's.
    let _ = fs::remove_dir_all(target_dir().join("bpf-build"));
    outcome
}

fn install(directory: &Path) -> Result<Command> {
    let root = target_dir().join("debug/installed");
    let _ = fs::remove_dir_all(&root);
    let commit = git("rev-parse HEAD").read()?;
    // Sharing the target directory reuses the dependencies that are built already.
    let mut install = cargo("install --quiet --locked --debug limiter-user --target-dir");
    install.arg(target_dir()).arg("--root").arg(root).current_dir(directory);
    // Optimising our own crates would take minutes.
    install.args(["--config", "profile.dev.opt-level = 0"]);
    install.args(["--git", &format!("file://{}", top().display()), "--rev", &commit]);
    Ok(install)
}

/// Checks that a build with only the compilers on `PATH` says what else to install.
fn without_tools(directory: &Path) -> Result<()> {
    for program in ["rustc", "cc", "as", "ar", "ld"] {
        symlink(
            find(program).with_context(|| format!("{program} is missing"))?,
            directory.join(program),
        )?;
    }
    let output = install(directory)?.env("PATH", directory).env_remove("PROTOC").output()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    // A second run on one commit finds the build script done, and needs no tool.
    let named = |remedy| output.status.success() || stderr.contains(remedy);
    ensure!(
        named("cargo install bpf-linker") && named("apt-get install protobuf-compiler"),
        "a build without its tools did not name them:\n{stderr}"
    );
    Ok(())
}
