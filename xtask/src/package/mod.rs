//! Makes the `.deb` and the tarball.

mod binary;
mod copyright;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
pub use binary::Arch;
use binary::Binary;

use crate::setup;
use crate::shell::{Run, target_dir, top};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const SERVICES: [&str; 2] = ["limiter", "limiter-control"];
const DOC: &str = "share/doc/limiter";

#[derive(clap::Args)]
pub struct Package {
    #[arg(long, value_enum, value_delimiter = ',', default_values = ["amd64", "arm64"])]
    pub arch: Vec<Arch>,
    /// Package a debug build, which is quicker to make and slow to run
    #[arg(long)]
    pub debug: bool,
}

fn profile(debug: bool) -> &'static str {
    if debug { "debug" } else { "release" }
}

impl Package {
    fn home(&self) -> PathBuf {
        target_dir().join(profile(self.debug)).join("package")
    }

    pub fn deb(&self, arch: Arch) -> PathBuf {
        self.home().join(format!("limiter_{VERSION}_{}.deb", arch.debian()))
    }

    pub fn run(&self) -> Result<()> {
        setup::install(setup::PACKAGE)?;
        let home = self.home();
        let stage = home.join("stage");
        for &arch in &self.arch {
            let binary = Binary::build(arch, self.debug)?;
            let _ = fs::remove_dir_all(&stage);
            let prefix = stage.join("usr");
            lay_out(&binary, &prefix)?;

            let tarball = home.join(format!("limiter-{VERSION}-{}.tar.gz", arch.machine()));
            units(&prefix, "/usr/local")?;
            pack_tarball(&prefix, &tarball)?;
            let deb = self.deb(arch);
            units(&prefix, "/usr")?;
            pack_deb(&stage, arch, self.debug, &deb)?;
            println!("{}\n{}", deb.display(), tarball.display());
        }
        Ok(fs::remove_dir_all(stage)?)
    }
}

/// Writes the files that both kinds of package hold. The binary generates its manual and its
/// completions, which also shows that it runs.
fn lay_out(binary: &Binary, prefix: &Path) -> Result<()> {
    copy(&binary.path, &prefix.join("bin/limiter"))?;
    let pages = prefix.join("share/man/man8");
    binary.command().arg("manual").arg(&pages).run()?;
    Command::new("gzip").args(["-9", "--no-name", "--recursive"]).arg(pages).run()?;
    for (shell, path) in [
        ("bash", "share/bash-completion/completions/limiter"),
        ("fish", "share/fish/vendor_completions.d/limiter.fish"),
        ("zsh", "share/zsh/site-functions/_limiter"),
    ] {
        write(&prefix.join(path), binary.command().args(["completions", shell]).read()? + "\n")?;
    }
    let doc = prefix.join(DOC);
    for source in [
        "README.md",
        "CONTRIBUTING.md",
        "LICENSE",
        "docs",
        "examples",
        "contrib",
        "packaging/default",
        "packaging/container",
    ] {
        copy(&top().join(source), &doc.join(source.trim_start_matches("packaging/")))?;
    }
    write(&doc.join("copyright"), copyright::notices(binary.arch)?)
}

fn units(prefix: &Path, installed_at: &str) -> Result<()> {
    for unit in SERVICES.map(|service| format!("{service}.service")) {
        let text = fs::read_to_string(top().join("packaging/systemd").join(&unit))?;
        let text = text.replace("=/usr/bin/", &format!("={installed_at}/bin/"));
        write(&prefix.join("lib/systemd/system").join(unit), text)?;
    }
    Ok(())
}

fn pack_tarball(prefix: &Path, tarball: &Path) -> Result<()> {
    let name = tarball.file_name().unwrap_or_default().to_string_lossy().replace(".tar.gz", "");
    Command::new("tar")
        .args(["--create", "--gzip", "--sort=name", "--owner=0", "--group=0", "--mode=u=rwX,go=rX"])
        .args([&format!("--transform=s|^\\.|{name}|"), "--file"])
        .arg(tarball)
        .arg(".")
        .current_dir(prefix)
        .run()
}

fn pack_deb(root: &Path, arch: Arch, debug: bool, deb: &Path) -> Result<()> {
    // Debian's zsh reads `vendor-completions` under /usr, and `site-functions` under /usr/local.
    let zsh = root.join("usr/share/zsh");
    fs::rename(zsh.join("site-functions"), zsh.join("vendor-completions"))?;
    fs::create_dir_all(root.join("etc/limiter"))?;
    fs::rename(root.join("usr").join(DOC).join("default"), root.join("etc/default"))?;

    let (kibibytes, meta) = (size(root)? >> 10, root.join("DEBIAN"));
    copy(&top().join("packaging/debian"), &meta)?;
    let control = fs::read_to_string(meta.join("control"))?;
    let built = format!(
        "Version: {VERSION}\nArchitecture: {}\nInstalled-Size: {kibibytes}\n",
        arch.debian()
    );
    write(&meta.join("control"), control + &built)?;
    write(&meta.join("conffiles"), SERVICES.map(|name| format!("/etc/default/{name}\n")).concat())?;
    Command::new("chmod").args(["--recursive", "u=rwX,go=rX,a-s"]).arg(root).run()?;
    Command::new("dpkg-deb")
        .args(["--root-owner-group", if debug { "-Znone" } else { "-Zxz" }, "--build"])
        .args([root, deb])
        .read()
        .map(drop)
}

fn children(directory: &Path) -> Result<Vec<PathBuf>> {
    fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect()
}

fn size(path: &Path) -> Result<u64> {
    match path.is_dir() {
        true => children(path)?.iter().map(|child| size(child)).sum(),
        false => Ok(path.metadata()?.size().next_multiple_of(1024)),
    }
}

fn copy(from: &Path, to: &Path) -> Result<()> {
    if from.is_dir() {
        let copy_child = |child: &PathBuf| copy(child, &to.join(child.strip_prefix(from)?));
        return children(from)?.iter().try_for_each(copy_child);
    }
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::copy(from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
}

fn write(path: &Path, text: String) -> Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
