//! A policy that is in force only until a deadline, unless it is confirmed.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use crate::{api::Reload, compile::Compiled, kernel, policy::Bundle};

pub struct Trial {
    pub bundle: Bundle,
    pub digests: Digests,
    pub deadline: u64,
}

/// Of a policy's text, and of that with its lists.
pub type Digests = [u64; 2];

pub fn digests(compiled: &Compiled) -> Digests {
    [compiled.text_digest, compiled.digest]
}

/// `running` is the deadline of the policy in force, if it is on trial and has the same text: a
/// restart or a SIGHUP that reads the file again confirms nothing, whatever has become of its lists.
pub fn deadline(reload: &Reload, running: Option<u64>) -> Option<u64> {
    let asked = reload.confirm_within.map(|it| kernel::now().saturating_add(it.as_nanos() as u64));
    asked.or(running.filter(|_| !reload.previous))
}

/// The policies that were not confirmed in time. Their files are still there, for a timer that
/// refreshes a list to load for good.
///
/// Going back takes out what the confirmed policy has too. So a new text stays here whatever its
/// lists become, and an old one only with the lists that it failed with.
#[derive(Default)]
pub struct Lapsed(BTreeSet<u64>);

impl Lapsed {
    pub fn add(&mut self, digests: Digests) {
        self.0.extend(digests);
    }

    pub fn remove(&mut self, digests: Digests) {
        self.0.retain(|digest| !digests.contains(digest));
    }

    pub fn check(&self, digests: Digests, reload: &Reload) -> Result<()> {
        let meant = reload.confirm_within.is_some() || reload.force || reload.previous;
        ensure!(
            meant || reload.dry_run || !digests.iter().any(|digest| self.0.contains(digest)),
            "this policy was tried and not confirmed in time, so nothing was changed; \
             mend it, try it again with --confirm-within, or use --force"
        );
        Ok(())
    }
}
