//! JSON kept in a pinned array, since a BPF file system holds no plain files. It needs no disk.

use std::{fs, path::Path};

use anyhow::{Context, Result};
use serde::{Serialize, de::DeserializeOwned};

use super::map::Map;

/// The last is padded with spaces.
type Page = [u8; 4096];

/// Replaces whatever is pinned there in one step.
pub fn write(path: &Path, value: &impl Serialize) -> Result<()> {
    let mut json = serde_json::to_vec(value)?;
    json.resize(json.len().next_multiple_of(size_of::<Page>()), b' ');
    let pages: &[Page] = json.as_chunks().0;
    let map = Map::<u32, Page>::array("limiter_json", pages.len() as u32, 0)?;
    pages.iter().zip(0..).try_for_each(|(page, index)| map.set(index, page))?;
    let draft = path.with_file_name("draft");
    if draft.exists() {
        fs::remove_file(&draft)?;
    }
    map.pin(&draft)?;
    Ok(fs::rename(draft, path)?)
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let map = Map::<u32, Page>::open(path)?;
    let mut json = Vec::new();
    for index in 0..map.capacity() {
        json.extend_from_slice(&*map.get(index)?.context("a page is missing")?);
    }
    serde_json::from_slice(&json).with_context(|| format!("cannot read {}", path.display()))
}
