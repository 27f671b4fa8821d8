//! Unpacks Debian's kernels under `target/`, without installing them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::debian::Apt;
use crate::shell::{Run, cached, only_file_in, tool};

pub struct Kernel {
    /// The release's name, such as `6.1.0-37-amd64`.
    pub release: String,
    root: PathBuf,
}

impl Kernel {
    /// Returns the cached kernel of a series such as `6.12`, or else unpacks apt's newest.
    pub fn fetch(series: &str) -> Result<Self> {
        let root = cached(&format!("kernels/{series}"), |scratch| {
            let release = newest(series)?;
            eprintln!("xtask: unpacking Linux {release}");
            let files = Apt::system(scratch).unpack(&[&format!("linux-image-{release}")])?;
            if !files.join("lib").exists() {
                fs::rename(files.join("usr/lib"), files.join("lib"))?;
            }
            tool("depmod").arg("--basedir").arg(&files).arg(release).run()?;
            Ok(files)
        })?;
        let modules = only_file_in(&root.join("lib/modules"))?;
        Ok(Self { release: modules.file_name().unwrap_or_default().display().to_string(), root })
    }

    pub fn image(&self) -> PathBuf {
        self.root.join(format!("boot/vmlinuz-{}", self.release))
    }

    pub fn modules(&self) -> PathBuf {
        self.root.join("lib/modules")
    }

    /// Returns the files that these modules need, in the order in which to load them.
    pub fn files_of(&self, modules: &[&str]) -> Result<Vec<PathBuf>> {
        let steps = tool("modprobe")
            .args(["--show-depends", "--all", "--set-version", &self.release, "--dirname"])
            .arg(&self.root)
            .args(modules)
            .read()?;
        let mut files = Vec::new();
        for file in steps.lines().filter_map(|step| step.strip_prefix("insmod ")) {
            let file = PathBuf::from(file.trim());
            if !files.contains(&file) {
                files.push(file);
            }
        }
        Ok(files)
    }
}

/// Returns the newest release of the plain flavour. The cloud flavour cannot mount the host's files.
fn newest(series: &str) -> Result<String> {
    let pattern = format!(
        r"^linux-image-{}\.[0-9]+(-[0-9]+|\+[a-z0-9.+]+)-amd64$",
        series.replace('.', r"\.")
    );
    let found = Command::new("apt-cache").args(["search", "--names-only", &pattern]).read()?;
    let numbers = |release: &&str| -> Vec<u32> {
        release.split(|c: char| !c.is_ascii_digit()).filter_map(|part| part.parse().ok()).collect()
    };
    let releases =
        found.lines().filter_map(|line| line.split(' ').next()?.strip_prefix("linux-image-"));
    releases.max_by_key(numbers).map(String::from).with_context(|| {
        format!("apt knows no Linux {series} for amd64; Debian 12 has 6.1 and 6.12, after `apt-get update`")
    })
}
