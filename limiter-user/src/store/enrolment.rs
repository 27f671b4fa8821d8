//! `enrolment.json`: the fallbacks that a fleet has set aside for this host, which is all that it
//! may use after a reboot until it hears from the allocator.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Store, VERSION, versioned};
use crate::lease::Fallbacks;

const FILE: &str = "enrolment.json";

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    host: String,
    fallbacks: Fallbacks,
}

impl Store {
    /// What was set aside under another name, as on a cloned disk, is not this host's.
    pub fn enrolment(&self, host: &str) -> Result<Fallbacks> {
        let file = self.read(FILE, versioned::<File>)?.filter(|file| file.host == host);
        Ok(file.map(|file| file.fallbacks).unwrap_or_default())
    }

    pub fn save_enrolment(&self, host: &str, fallbacks: &Fallbacks) -> Result<()> {
        let file = File { version: VERSION, host: host.into(), fallbacks: fallbacks.clone() };
        self.replace(FILE, |out| Ok(serde_json::to_writer_pretty(out, &file)?))
    }
}
