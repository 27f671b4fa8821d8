//! Finds the interfaces that a policy redirects to, and follows them as they come and go.

use anyhow::Result;
use limiter_common::abi::{MAX_REDIRECT_TARGETS, RedirectTarget, Switches};
use limiter_engine::compile::Manifest;

use super::{Generation, Interface};

pub(super) fn find(manifest: &Manifest) -> [RedirectTarget; MAX_REDIRECT_TARGETS] {
    let mut exits = [RedirectTarget::default(); MAX_REDIRECT_TARGETS];
    for (exit, name) in exits.iter_mut().zip(manifest.exits()) {
        match Interface::find(name) {
            Ok(Interface { index, mac, .. }) => (exit.interface, exit.mac) = (index, mac),
            Err(_) => exit.gone = 1,
        }
    }
    exits
}

impl Generation {
    /// Returns the interfaces that have gone, or come back, each with whether it is there now.
    pub fn follow_exits(&self) -> Result<Vec<(&str, bool)>> {
        let (exits, switches) = (find(&self.manifest), self.switches()?);
        if exits != switches.redirect_targets {
            self.set_switches(&Switches { redirect_targets: exits, ..switches })?;
        }
        let states =
            self.manifest.exits().into_iter().zip(exits.iter().zip(&switches.redirect_targets));
        let changed = states.filter(|(_, (now, before))| now.gone != before.gone);
        Ok(changed.map(|(name, (now, _))| (name, now.gone == 0)).collect())
    }
}
