//! Builds the static binary for one architecture, and runs it, under QEMU if it is foreign.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::setup;
use crate::shell::{Run, cargo, target_dir};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    pub const OWN: Self = if cfg!(target_arch = "aarch64") { Self::Arm64 } else { Self::Amd64 };

    pub fn debian(self) -> &'static str {
        match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }

    pub fn machine(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    pub fn triple(self) -> String {
        format!("{}-unknown-linux-gnu", self.machine())
    }

    fn is_foreign(self) -> bool {
        self.machine() != ARCH
    }
}

pub struct Binary {
    pub arch: Arch,
    pub path: PathBuf,
}

impl Binary {
    pub fn build(arch: Arch, debug: bool) -> Result<Self> {
        let mut build = cargo("rustc --locked --package limiter-user --bin limiter");
        build.args((!debug).then_some("--release"));
        let mut directory = target_dir();
        if arch.is_foreign() {
            directory = cross(&mut build, arch)?;
        }
        // Only the final link needs this flag, so the libraries are shared with other builds.
        build.args(["--", "-Ctarget-feature=+crt-static"]).run()?;
        Ok(Self { arch, path: directory.join(super::profile(debug)).join("limiter") })
    }

    pub fn command(&self) -> Command {
        if !self.arch.is_foreign() {
            return Command::new(&self.path);
        }
        let mut qemu = Command::new(format!("qemu-{}", self.arch.machine()));
        qemu.arg(&self.path);
        qemu
    }
}

/// Sets `build` up to cross-compile, and returns the directory that will hold its profiles.
fn cross(build: &mut Command, arch: Arch) -> Result<PathBuf> {
    setup::install(if arch == Arch::Arm64 { setup::FOR_ARM64 } else { setup::FOR_AMD64 })?;
    let (triple, home) = (arch.triple(), target_dir().join("cross"));
    let linker = format!("target.{triple}.linker = '{}-linux-gnu-gcc'", arch.machine());
    build.args(["--target", &triple, "--config", &linker, "--target-dir"]).arg(&home);
    let library =
        Command::new("rustc").args(["--print", "target-libdir", "--target", &triple]).read()?;
    if !Path::new(&library).exists() {
        // The standard library's source is here for the XDP program anyway, so this needs no download from rustup.
        build.arg("-Zbuild-std").env("RUSTC_BOOTSTRAP", "1");
    }
    Ok(home.join(triple))
}
