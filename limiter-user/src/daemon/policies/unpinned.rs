//! Loads a policy on a daemon without an interface, where the kernel has no part in it.

use std::sync::atomic::Ordering::Relaxed;

use super::Policies;
use crate::{
    api::Reload,
    compile::{Compiled, advise},
    kernel,
    policy::Bundle,
    report::{Changed, Outcome, Reloaded},
};

impl Policies {
    /// The outcome lists no changes yet: those of the request rules are all that there will be.
    pub(super) fn adopt(
        &mut self,
        compiled: &Compiled,
        bundle: Bundle,
        reload: &Reload,
    ) -> Outcome {
        let unpinned = self.options.unpinned.clone();
        let mut warnings = Vec::from_iter(advise(compiled).iter().map(ToString::to_string));
        let mut reloaded = Reloaded {
            applied: !reload.dry_run,
            policy_version: unpinned.policy_version.load(Relaxed) + 1,
            changes: Vec::new(),
            unchanged: 0,
            confirm_within: None,
        };
        if reloaded.applied {
            // Reading the same file again does not confirm it.
            let same = self.on_trial.as_ref().filter(|(it, _)| it.text == bundle.text);
            let inherited = same.filter(|_| !reload.previous).map(|&(_, deadline)| deadline);
            let asked =
                reload.confirm_within.map(|it| kernel::now().saturating_add(it.as_nanos() as u64));
            let deadline = asked.or(inherited).unwrap_or(0);
            unpinned.policy_version.store(reloaded.policy_version, Relaxed);
            unpinned.deadline.store(deadline, Relaxed);
            self.source.note_in_force(compiled);
            self.on_trial = Some((bundle, deadline));
            if deadline == 0 {
                warnings.extend(self.confirm());
            }
            reloaded.confirm_within = self.time_to_confirm().map(|time| time.as_secs_f64());
        }
        Outcome { changed: Changed::Reloaded(reloaded), warnings }
    }
}
