//! Reads and writes `enrolment.json`, which holds the fallbacks that the fleet has set aside for
//! this host. After a reboot the host may use only those until it gets a lease.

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

/// Ignores a file that was written under another host name, as on a cloned disk.
pub fn read(store: &Store, host: &str) -> Result<Fallbacks> {
    let file = store.read(FILE, versioned::<File>)?.filter(|file| file.host == host);
    Ok(file.map(|file| file.fallbacks).unwrap_or_default())
}

pub fn save(store: &Store, host: &str, fallbacks: &Fallbacks) -> Result<()> {
    let file = File { version: VERSION, host: host.into(), fallbacks: fallbacks.clone() };
    store.replace(FILE, |out| Ok(serde_json::to_writer_pretty(out, &file)?))
}
