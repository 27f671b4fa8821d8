//! `quotas.json`: how much of each packet quota has been used in its current period.

use anyhow::Result;
use limiter_engine::compile::Usages;
use serde::{Deserialize, Serialize};

use super::{Store, VERSION, versioned};

const FILE: &str = "quotas.json";

#[derive(Serialize, Deserialize)]
struct File<T> {
    version: u32,
    quotas: T,
}

impl Store {
    pub fn quotas(&self) -> Result<Usages> {
        Ok(self.read(FILE, versioned::<File<Usages>>)?.map(|file| file.quotas).unwrap_or_default())
    }

    pub fn save_quotas(&self, quotas: &Usages) -> Result<()> {
        let file = File { version: VERSION, quotas };
        self.replace(FILE, |out| Ok(serde_json::to_writer(out, &file)?))
    }
}
