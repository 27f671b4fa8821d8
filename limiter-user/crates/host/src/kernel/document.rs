//! Keeps a JSON document in a pinned array, because a BPF file system cannot hold plain files.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use bytemuck::Pod;
use serde::{Serialize, de::DeserializeOwned};

use super::map::Map;

/// One element of the array. The last one is padded with spaces.
type Page = [u8; 4096];

/// Replaces whatever is pinned at `path`, in one step.
pub(super) fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let mut json = serde_json::to_vec(value)?;
    json.resize(json.len().next_multiple_of(size_of::<Page>()), b' ');
    let pages: &[Page] = json.as_chunks().0;
    let map = Map::<u32, Page>::array("limiter_json", pages.len() as u32, 0)?;
    pages.iter().zip(0..).try_for_each(|(page, index)| map.set(index, page))?;
    map.replace_pin(path)
}

pub(super) fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let map = Map::<u32, Page>::open(path)?;
    let mut json = Vec::new();
    for index in 0..map.capacity() {
        json.extend_from_slice(&*map.get(index)?.context("a page is missing")?);
    }
    serde_json::from_slice(&json).with_context(|| format!("cannot read {}", path.display()))
}

impl<V: Pod> Map<u32, V> {
    /// Pins the array at `path`. A reader finds either the earlier pin or this one.
    pub(super) fn replace_pin(&self, path: &Path) -> Result<()> {
        let temporary = path.with_file_name("draft");
        if temporary.exists() {
            fs::remove_file(&temporary)?;
        }
        self.pin(&temporary)?;
        Ok(fs::rename(temporary, path)?)
    }
}
