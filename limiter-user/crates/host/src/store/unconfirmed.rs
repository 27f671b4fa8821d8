//! `unconfirmed.json`: the policies that went on trial and were never confirmed. Their files are
//! still there, for a reboot or a timer that refreshes a list to load for good.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Store, encode, versioned};

const FILE: &str = "unconfirmed.json";
const MOST_DIGESTS: usize = 64;

/// Of a policy's text, and of that with its lists.
#[derive(Clone, Copy)]
pub struct Digests {
    pub text: u64,
    pub whole: u64,
}

impl Digests {
    fn has(self, digest: u64) -> bool {
        digest == self.text || digest == self.whole
    }
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Unconfirmed {
    /// Newest first.
    digests: Vec<u64>,
    /// Of the whole policy that was last enforced for good.
    pub fallback: Option<u64>,
}

impl Unconfirmed {
    pub fn holds(&self, policy: Digests) -> bool {
        self.digests.iter().any(|&digest| policy.has(digest))
    }

    /// What `fallback` has too is left out. So a new text is held whatever its lists become, and
    /// an old one only with the lists that it was tried with.
    pub fn add(&mut self, policy: Digests, fallback: Option<Digests>) {
        self.digests.retain(|&digest| !policy.has(digest));
        self.digests.splice(..0, [policy.text, policy.whole]);
        self.digests.truncate(MOST_DIGESTS);
        match fallback {
            Some(fallback) => self.confirm(fallback),
            None => self.fallback = None,
        }
    }

    pub fn confirm(&mut self, policy: Digests) {
        self.digests.retain(|&digest| !policy.has(digest));
        self.fallback = (!self.digests.is_empty()).then_some(policy.whole);
    }
}

impl Store {
    pub fn unconfirmed(&self) -> Result<Unconfirmed> {
        Ok(self.read(FILE, versioned)?.unwrap_or_default())
    }

    pub fn save_unconfirmed(&self, unconfirmed: &Unconfirmed) -> Result<()> {
        self.replace(FILE, |out| out.write_all(&encode(unconfirmed)))
    }
}
