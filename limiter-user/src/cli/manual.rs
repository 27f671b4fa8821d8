//! `limiter completions` and `limiter manual`, both generated from the clap definitions.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use clap::Command;
use clap_complete::Shell;
use clap_mangen::Man;

use super::Output;

/// The manual's section for administration commands.
const SECTION: &str = "8";

#[derive(clap::Args)]
pub(super) struct Completions {
    /// The shell to generate the script for
    shell: Shell,
}

impl Completions {
    pub fn run(self, mut limiter: Command, output: Output) -> Result<()> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut limiter, "limiter", &mut script);
        output.write(String::from_utf8(script)?)
    }
}

#[derive(clap::Args)]
pub(super) struct Manual {
    /// The directory to write to, such as /usr/local/share/man/man8
    directory: PathBuf,
}

impl Manual {
    pub fn run(self, limiter: Command) -> Result<()> {
        let mut limiter = limiter.disable_help_subcommand(true);
        // This gives each subcommand its full name and the common options.
        limiter.build();
        fs::create_dir_all(&self.directory)
            .and_then(|()| self.write(&limiter))
            .with_context(|| format!("cannot write to {}", self.directory.display()))
    }

    fn write(&self, command: &Command) -> std::io::Result<()> {
        let source = concat!("limiter ", env!("CARGO_PKG_VERSION"));
        Man::new(command.clone()).section(SECTION).source(source).generate_to(&self.directory)?;
        let mut shown = command.get_subcommands().filter(|command| !command.is_hide_set());
        shown.try_for_each(|command| self.write(command))
    }
}
