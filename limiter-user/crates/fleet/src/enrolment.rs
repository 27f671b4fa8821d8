//! `enrolment.json`: the fallbacks that a fleet has set aside for this host, which is all that it
//! may use after a reboot until it hears from the allocator.

use anyhow::Result;
use limiter_host::store::{Store, VERSION, versioned};
use serde::{Deserialize, Serialize};

use crate::lease::Fallbacks;

const FILE: &str = "enrolment.json";

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    host: String,
    fallbacks: Fallbacks,
}

/// What was set aside under another name, as on a cloned disk, is not this host's.
pub fn read(store: &Store, host: &str) -> Result<Fallbacks> {
    let file = store.read(FILE, versioned::<File>)?.filter(|file| file.host == host);
    Ok(file.map(|file| file.fallbacks).unwrap_or_default())
}

pub fn save(store: &Store, host: &str, fallbacks: &Fallbacks) -> Result<()> {
    let file = File { version: VERSION, host: host.into(), fallbacks: fallbacks.clone() };
    store.replace(FILE, |out| Ok(serde_json::to_writer_pretty(out, &file)?))
}
