//! Where the daemon's policy comes from: its own file, or the fleet.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tokio::sync::watch;

use super::Options;
use crate::{compile::Compiled, policy::Bundle};

pub struct Source {
    file: Option<PathBuf>,
    version: watch::Sender<Option<u64>>,
}

impl Source {
    /// With the policy to start on.
    pub fn open(options: &Options) -> Result<(Self, Compiled, Bundle)> {
        let source = Self { file: options.policy.clone(), version: watch::Sender::new(None) };
        let (compiled, bundle) = source.read(None)?;
        Ok((source, compiled, bundle))
    }

    /// The policy in `file`, or else the daemon's own.
    pub fn read(&self, file: Option<&Path>) -> Result<(Compiled, Bundle)> {
        Ok(Compiled::read(file.or(self.file.as_deref()).context("there is no policy")?)?)
    }

    pub fn compile(&self, bundle: &Bundle) -> Result<Compiled> {
        Ok(Compiled::from_bundle(bundle)?)
    }

    /// Whether `compiled` is a version of the fleet's that this host has loaded before.
    pub fn has_proven(&self, _compiled: &Compiled) -> bool {
        false
    }

    pub fn note_in_force(&mut self, _compiled: &Compiled, _bundle: &Bundle) {
        self.version.send_replace(None);
    }

    pub fn version(&self) -> watch::Receiver<Option<u64>> {
        self.version.subscribe()
    }
}
