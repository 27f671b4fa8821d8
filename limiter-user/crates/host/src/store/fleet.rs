//! Stores what a fleet's host needs in order to start while etcd is unreachable.

use std::slice;

use anyhow::{Context, Result};
use limiter_policy::Bundle;
use serde::{Serialize, de::DeserializeOwned};

use super::{Store, encode, history::first_line, pack, unpack, versioned};

/// Holds a line of JSON that describes the policy's version, and then the packed policy.
const POLICY: &str = "fleet-policy";

impl Store {
    pub fn fleet_policy<V: DeserializeOwned>(&self) -> Result<Option<(V, Bundle)>> {
        self.read(POLICY, |bytes| {
            let (version, packed) = first_line(bytes);
            Ok((versioned(version)?, unpack(packed)?.pop().context("it is empty")?))
        })
    }

    pub fn save_fleet_policy(&self, version: &impl Serialize, bundle: &Bundle) -> Result<()> {
        self.replace(POLICY, |out| {
            out.write_all(&encode(version))?;
            out.write_all(b"\n")?;
            pack(slice::from_ref(bundle), out)
        })
    }

    pub fn forget_fleet_policy(&self) -> Result<()> {
        let path = self.directory.join(POLICY);
        match std::fs::remove_file(&path) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(()),
            result => result.with_context(|| format!("cannot remove {}", path.display())),
        }
    }

    /// Reads the struct in `fleet-SUBJECT.json`.
    pub fn fleet_state<T: DeserializeOwned>(&self, subject: &str) -> Result<Option<T>> {
        self.read(&format!("fleet-{subject}.json"), versioned)
    }

    pub fn save_fleet_state(&self, subject: &str, note: &impl Serialize) -> Result<()> {
        self.replace(&format!("fleet-{subject}.json"), |out| out.write_all(&encode(note)))
    }
}
