//! `requests.json`: what the keys of request rules have spent, under salted hashes of them.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Store, VERSION, versioned};
use crate::request::Saved;

const FILE: &str = "requests.json";

#[derive(Serialize, Deserialize)]
struct File<T> {
    version: u32,
    spent: T,
}

impl Store {
    pub fn requests(&self) -> Result<Saved> {
        Ok(self.read(FILE, versioned::<File<Saved>>)?.map(|file| file.spent).unwrap_or_default())
    }

    pub fn save_requests(&self, spent: &Saved) -> Result<()> {
        self.replace(FILE, |out| Ok(serde_json::to_writer(out, &File { version: VERSION, spent })?))
    }
}
