//! Finds and runs other programs.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// Returns the workspace's root directory.
pub fn top() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a member")
}

/// Returns a cargo command that runs in the workspace's root. `arguments` is split at spaces.
pub fn cargo(arguments: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(arguments.split_whitespace()).current_dir(top());
    without_package_variables(cargo)
}

/// Removes the variables that describe xtask's own package. ring's build script watches them, so it
/// would run again under a cargo that inherited them.
pub fn without_package_variables(mut command: Command) -> Command {
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|own| name.to_string_lossy().starts_with(own))
        {
            command.env_remove(name);
        }
    }
    command
}

/// Returns a git command that runs in the workspace's root. `arguments` is split at spaces.
pub fn git(arguments: &str) -> Command {
    let mut git = Command::new("git");
    git.args(arguments.split_whitespace()).current_dir(top());
    git
}

/// Returns `PATH` with the sbin directories, which Debian gives only to root.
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

/// Returns a command for a program that may be in an sbin directory.
pub fn tool(program: &str) -> Command {
    Command::new(find(program).unwrap_or(program.into()))
}

/// Returns cargo's target directory, in which this program is `debug/xtask`.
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
    /// Runs the command to its end, with its output on the user's terminal.
    fn run(&mut self) -> Result<()>;

    /// Runs the command to its end, and returns its stdout.
    fn read(&mut self) -> Result<String>;

    /// Replaces this process with the command, so that the exit status and Ctrl-C are the command's own.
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
        let (status, stderr) = (output.status, String::from_utf8_lossy(&output.stderr));
        ensure!(status.success(), "`{}` failed ({status})\n{}", words(self), stderr.trim());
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
