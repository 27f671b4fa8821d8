//! A policy that is in force only until a deadline, unless it is confirmed.

use crate::{api::Reload, kernel, policy::Bundle};

pub struct Trial {
    pub bundle: Bundle,
    pub deadline: u64,
}

/// `running` is the deadline of the policy in force, if it is on trial and has the same text: a
/// restart or a SIGHUP that reads the file again confirms nothing, whatever has become of its lists.
pub fn deadline(reload: &Reload, running: Option<u64>) -> Option<u64> {
    let asked = reload.confirm_within.map(|it| kernel::now().saturating_add(it.as_nanos() as u64));
    asked.or(running.filter(|_| !reload.previous))
}
