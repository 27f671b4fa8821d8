//! Unpacks Debian packages of another suite or architecture, without installing them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::shell::Run;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// An apt with package lists of its own, so that the machine's lists stay as they are.
pub struct Apt {
    home: PathBuf,
    options: Vec<String>,
}

impl Apt {
    /// Fetches the machine's own sources' lists for another architecture, into `home`.
    pub fn for_architecture(home: &Path, architecture: &str) -> Result<Self> {
        let options =
            ["Architecture", "Architectures"].map(|key| format!("APT::{key}={architecture}"));
        Self::update(home, options.into())
    }

    /// Fetches another suite's lists from the machine's Debian mirror, into `home`.
    pub fn for_suite(home: &Path, suite: &str) -> Result<Self> {
        let mirrors = Command::new("apt-get")
            .args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian"])
            .read()?;
        let mirror = mirrors.lines().next();
        let mirror = mirror.context("apt knows no Debian mirror: run `apt-get update`")?;
        let sources = home.join("sources.list");
        fs::create_dir_all(home)?;
        fs::write(
            &sources,
            format!("deb [target=Packages signed-by={KEYRING}] {mirror} {suite} main\n"),
        )?;
        let list = format!("Dir::Etc::SourceList={}", sources.display());
        Self::update(home, vec![list, "Dir::Etc::SourceParts=/dev/null".into()])
    }

    fn update(home: &Path, mut options: Vec<String>) -> Result<Self> {
        fs::create_dir_all(home.join("lists/partial"))?;
        options.extend([
            "Dir::State::status=/dev/null".into(),
            format!("Dir::State::Lists={}/lists", home.display()),
            format!("Dir::Cache={}", home.display()),
        ]);
        let apt = Self { home: home.into(), options };
        apt.command("apt-get").args(["-qq", "update"]).run()?;
        Ok(apt)
    }

    /// Uses the machine's own lists, and `home` for downloads.
    pub fn system(home: &Path) -> Self {
        Self { home: home.into(), options: Vec::new() }
    }

    pub fn command(&self, program: &str) -> Command {
        let mut apt = Command::new(program);
        apt.args(self.options.iter().flat_map(|option| ["-o", option]));
        apt
    }

    /// Downloads `packages` and extracts them. Returns the directory that holds their files.
    pub fn unpack(&self, packages: &[&str]) -> Result<PathBuf> {
        let (downloads, files) = (self.home.join("downloads"), self.home.join("files"));
        fs::create_dir_all(&downloads)?;
        let mut download = self.command("apt-get");
        download.args(["-qq", "download"]).args(packages).current_dir(&downloads);
        download.run().context("the package lists may be stale: run `apt-get update`")?;
        for package in fs::read_dir(downloads)? {
            Command::new("dpkg-deb").arg("--extract").args([&package?.path(), &files]).run()?;
        }
        Ok(files)
    }
}
