//! Finding and running other programs.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// The top of the workspace.
pub fn top() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a member")
}

/// Cargo with the words of `arguments`, at the top of the workspace.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.current_dir(top());
    // These describe xtask itself. ring's build script watches them, and would run again.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|own| name.to_string_lossy().starts_with(own))
        {
            cargo.env_remove(name);
        }
    }
    cargo.args(arguments.split_whitespace());
    cargo
}

/// Git with the words of `arguments`, at the top of the workspace.
pub fn git(arguments: &str) -> Command {
    let mut git = Command::new("git");
    git.args(arguments.split_whitespace()).current_dir(top());
    git
}

/// `PATH` as root has it: Debian keeps the sbin directories off everyone else's.
pub fn search_path() -> Vec<PathBuf> {
    let own = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&own).chain(["/usr/sbin".into(), "/sbin".into()]).collect()
}

pub fn find(program: &str) -> Option<PathBuf> {
    search_path().iter().map(|directory| directory.join(program)).find(|path| path.is_file())
}

pub fn is_installed(program: &str) -> bool {
    find(program).is_some()
}

/// A program that may be in an sbin directory.
pub fn tool(program: &str) -> Command {
    Command::new(find(program).unwrap_or(program.into()))
}

/// Where cargo builds, wherever it has been told to: this program is `debug/xtask` in it.
pub fn target_dir() -> PathBuf {
    let own = env::current_exe().expect("a program can find its own file");
    own.ancestors().nth(2).expect("cargo built this").into()
}

/// Returns `target/NAME`, and has `make` produce it first if it is missing.
///
/// `make` works in an empty directory, and returns the path of its result there. The result is
/// renamed into place, so an interrupted run leaves nothing that looks complete.
pub fn cached(name: &str, make: impl FnOnce(&Path) -> Result<PathBuf>) -> Result<PathBuf> {
    let path = target_dir().join(name);
    if !path.exists() {
        let scratch = path.with_added_extension("partial");
        let _ = fs::remove_dir_all(&scratch);
        fs::create_dir_all(&scratch)?;
        fs::rename(make(&scratch)?, &path)?;
        fs::remove_dir_all(scratch)?;
    }
    Ok(path)
}

pub fn only_file_in(directory: &Path) -> Result<PathBuf> {
    let entry = fs::read_dir(directory).ok().and_then(|mut entries| entries.next()?.ok());
    Ok(entry.with_context(|| format!("{} holds nothing", directory.display()))?.path())
}

pub trait Run {
    /// Runs to the end, in view of the user.
    fn run(&mut self) -> Result<()>;

    /// Runs to the end, and returns what it printed.
    fn read(&mut self) -> Result<String>;

    /// Takes this process's place, so that the exit status and Ctrl-C are the command's own.
    fn finish(&mut self) -> Result<()>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        let status = self.status().with_context(|| format!("cannot start `{}`", words(self)))?;
        ensure!(status.success(), "`{}` failed ({status})", words(self));
        Ok(())
    }

    fn read(&mut self) -> Result<String> {
        let output = self.output().with_context(|| format!("cannot start `{}`", words(self)))?;
        ensure!(output.status.success(), "`{}` failed ({})", words(self), output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }

    fn finish(&mut self) -> Result<()> {
        Err(self.exec()).with_context(|| format!("cannot start `{}`", words(self)))
    }
}

fn words(command: &Command) -> String {
    let program = Path::new(command.get_program()).file_name();
    let words = program.into_iter().chain(command.get_args());
    words.map(|word| word.to_string_lossy()).collect::<Vec<_>>().join(" ")
}
