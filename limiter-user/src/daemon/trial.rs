//! A policy that is in force only until a deadline, unless it is confirmed.

use limiter_engine::compile::Compiled;
use limiter_host::{api::Reload, kernel, store::Digests};
use limiter_policy::Bundle;

pub const NEVER_CONFIRMED: &str = "was tried and never confirmed";
pub const REMEDY: &str = "mend it, try it again with --confirm-within, or use --force";

pub struct Trial {
    pub bundle: Bundle,
    pub digests: Digests,
    pub deadline: u64,
}

/// How a policy that is about to be loaded stands to the one in force.
#[derive(Clone, Copy, PartialEq)]
pub enum Standing {
    New,
    /// Its text is on trial until then, whatever has become of its lists.
    OnTrial(u64),
    /// It is enforced for good already.
    Confirmed,
}

impl Standing {
    /// A restart or a SIGHUP that reads the file again confirms nothing.
    pub fn deadline(self, reload: &Reload) -> Option<u64> {
        match (reload.confirm_within, self) {
            (Some(time), _) => Some(kernel::now().saturating_add(time.as_nanos() as u64)),
            (None, Self::OnTrial(deadline)) if !reload.previous => Some(deadline),
            (None, _) => None,
        }
    }
}

pub fn digests(compiled: &Compiled) -> Digests {
    Digests { text: compiled.text_digest, whole: compiled.digest }
}
