//! `unconfirmed.json`: the policies that were loaded with a deadline and never confirmed.
//!
//! A rollback leaves the policy file unchanged. Without this record, a reboot or a timer that
//! refreshes a list would load that file again, permanently.

use limiter_engine::compile::digest;
use limiter_policy::Bundle;
use serde::{Deserialize, Serialize};

use super::{Store, encode, history::MAX_POLICIES};

const FILE: &str = "unconfirmed.json";
const MAX_DIGESTS: usize = 64;

/// Identifies a policy.
#[derive(Clone, Copy)]
pub struct Digests {
    /// The digest of the policy file alone.
    pub text: u64,
    /// The digest of the policy file together with its lists.
    pub whole: u64,
}

impl Digests {
    pub fn of(bundle: &Bundle) -> Self {
        Self { text: digest::of_text(&bundle.text), whole: digest::of_bundle(bundle) }
    }

    fn contains(self, digest: u64) -> bool {
        digest == self.text || digest == self.whole
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Unconfirmed {
    /// The digests of the unconfirmed policies, newest first.
    digests: Vec<u64>,
    /// The whole digest of the last policy that was enforced without a deadline.
    pub fallback: Option<u64>,
    /// The whole digests of the policies in the history that have only run under `--shadow`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    shadow_only: Vec<u64>,
}

impl Unconfirmed {
    pub fn contains(&self, policy: Digests) -> bool {
        self.digests.iter().any(|&digest| policy.contains(digest))
    }

    /// Records a policy, except for any digest that it shares with `fallback`. A new policy file is
    /// therefore refused with any lists, and a confirmed one only with the lists that were tried.
    pub fn add(&mut self, policy: Digests, fallback: Option<Digests>) {
        self.digests.retain(|&digest| !policy.contains(digest));
        self.digests.splice(..0, [policy.text, policy.whole]);
        self.digests.truncate(MAX_DIGESTS);
        match fallback {
            Some(fallback) => self.confirm(fallback),
            None => self.fallback = None,
        }
    }

    pub fn confirm(&mut self, policy: Digests) {
        self.digests.retain(|&digest| !policy.contains(digest));
        self.fallback = (!self.digests.is_empty()).then_some(policy.whole);
    }

    pub fn is_shadow_only(&self, whole: u64) -> bool {
        self.shadow_only.contains(&whole)
    }

    pub fn set_shadow_only(&mut self, whole: u64, shadow_only: bool) {
        self.shadow_only.retain(|&digest| digest != whole);
        self.shadow_only.splice(..0, shadow_only.then_some(whole));
        self.shadow_only.truncate(MAX_POLICIES);
    }
}

impl Store {
    pub fn unconfirmed(&self) -> Unconfirmed {
        self.read_or_default(FILE, super::versioned)
    }

    pub fn save_unconfirmed(&self, unconfirmed: &Unconfirmed) -> anyhow::Result<()> {
        self.replace(FILE, |out| out.write_all(&encode(unconfirmed)))
    }
}
