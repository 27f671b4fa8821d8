//! Builds the last released `limiter`, which the upgrade tests start from.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::shell::{Run, cargo, git, target_dir};

/// The variable that tells the tests where the binary is. A user may set it to skip the build.
pub const VARIABLE: &str = "LIMITER_RELEASED";
const COMMIT: &str = "bc261596e4d9dfac1c5cbb06bbaad45fb9897e4a";
const SHORT_COMMIT: &str = COMMIT.split_at(7).0;

/// The directories under `target` in which cargo keeps built dependencies, for the host and for BPF.
const PROFILES: [&str; 3] = ["debug", "bpf-build/bpf", "bpf-build/bpfel-unknown-none/bpf"];

/// Returns the binary's path, and builds it first if it is missing.
///
/// Build the current binary before this, so that its dependencies can be reused.
pub fn binary() -> Result<PathBuf> {
    if let Some(named) = env::var_os(VARIABLE) {
        let named = path::absolute(named).with_context(|| format!("{VARIABLE} is empty"))?;
        ensure!(
            named.is_file(),
            "{VARIABLE} names {}, which is not a file; unset it to build the released binary",
            named.display()
        );
        return Ok(named);
    }
    let home = target_dir().join("released").join(SHORT_COMMIT);
    let binary = home.join("limiter");
    if !binary.exists() {
        eprintln!("xtask: building the released binary, from commit {SHORT_COMMIT}");
        let source = home.join("source");
        let _ = fs::remove_dir_all(&source);
        extract(&source)?;
        fs::rename(build(&source)?, &binary)?;
        fs::remove_dir_all(source)?;
    }
    Ok(binary)
}

fn extract(source: &Path) -> Result<()> {
    if git("cat-file -e").arg(COMMIT).read().is_err() {
        git("fetch --quiet origin").arg(COMMIT).run().with_context(|| {
            format!(
                "the upgrade tests need commit {SHORT_COMMIT}, which this checkout lacks: \
                 run `git fetch --unshallow`, or set {VARIABLE} to a binary of that release"
            )
        })?;
    }
    fs::create_dir_all(source)?;
    let archive = source.join("source.tar");
    git("archive --output").arg(&archive).arg(COMMIT).run()?;
    Command::new("tar").arg("--extract").arg("--file").arg(archive).current_dir(source).run()
}

/// Builds in a target directory of its own. Cargo identifies a workspace's crates by their relative
/// paths, so in a shared directory it would take the released crates for the current ones.
fn build(source: &Path) -> Result<PathBuf> {
    let target = source.join("target");
    for profile in PROFILES {
        for kind in [".fingerprint", "build", "deps"] {
            let directory = Path::new(profile).join(kind);
            copy_dependencies(&target_dir().join(&directory), &target.join(&directory))?;
        }
    }
    // Dependencies have optimisation levels of their own, which this setting leaves alone.
    cargo("build --locked --bin limiter --config profile.dev.opt-level=0 --target-dir")
        .arg(&target)
        .current_dir(source)
        .run()?;
    Ok(target.join("debug/limiter"))
}

/// Copies all but our own crates and programs. Hard links would let cargo overwrite the originals.
fn copy_dependencies(from: &Path, to: &Path) -> Result<()> {
    let entries = fs::read_dir(from).into_iter().flatten().flatten();
    let entries = entries.filter(|entry| !entry.file_name().to_string_lossy().contains("limiter"));
    let is_program = |path: &PathBuf| path.is_file() && path.extension().is_none();
    let paths = Vec::from_iter(entries.map(|entry| entry.path()).filter(|path| !is_program(path)));
    if paths.is_empty() {
        return Ok(());
    }
    fs::create_dir_all(to)?;
    // Cargo judges freshness by modification times, which `--archive` keeps.
    Command::new("cp").args(["--archive", "--reflink=auto"]).args(paths).arg(to).run()
}
