//! `requests.json`: what the keys of request rules have spent, under salted hashes of them.

use anyhow::Result;
use limiter_host::store::{Store, VERSION, versioned};
use serde::{Deserialize, Serialize};

use crate::Saved;

const FILE: &str = "requests.json";

#[derive(Serialize, Deserialize)]
struct File<T> {
    version: u32,
    spent: T,
}

pub fn read(store: &Store) -> Result<Saved> {
    Ok(store.read(FILE, versioned::<File<Saved>>)?.map(|file| file.spent).unwrap_or_default())
}

pub fn save(store: &Store, spent: &Saved) -> Result<()> {
    store.replace(FILE, |out| Ok(serde_json::to_writer(out, &File { version: VERSION, spent })?))
}
