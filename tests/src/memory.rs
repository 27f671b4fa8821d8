//! Measures the memory of a running limiter, as the kernel counts it.

use std::{
    collections::BTreeSet,
    fs,
    os::fd::{AsFd, AsRawFd},
};

use anyhow::{Context, Result};
use aya::{
    maps::{ArrayOfMaps, Map, MapData, MapError, MapInfo, MapType},
    programs::loaded_programs,
};
use limiter_lab::End;

use crate::daemon::{Running, program_id};

#[derive(Clone, Copy)]
pub struct Memory {
    /// The size of every map that the attached program can reach.
    pub kernel_bytes: u64,
    /// The daemon's resident set.
    pub daemon_bytes: u64,
}

impl Memory {
    pub fn of(daemon: &Running, device: &End) -> Result<Self> {
        let kernel_bytes = maps_on(device)?.into_iter().map(map_bytes).sum::<Result<_>>()?;
        let daemon_bytes = 1024 * field(&format!("/proc/{}/status", daemon.id()), "VmRSS:")?;
        Ok(Self { kernel_bytes, daemon_bytes })
    }
}

fn maps_on(device: &End) -> Result<BTreeSet<u32>> {
    let id = program_id(device).context("no XDP program is attached")?;
    let program = loaded_programs().flatten().find(|program| program.id() == id);
    let ids = program.context("the XDP program is gone")?.map_ids()?;
    let mut maps = BTreeSet::new();
    for id in ids.context("this kernel does not list a program's maps")? {
        maps.insert(id);
        maps.extend(maps_inside(id)?);
    }
    Ok(maps)
}

fn maps_inside(id: u32) -> Result<Vec<u32>> {
    if MapInfo::from_id(id)?.map_type()? != MapType::ArrayOfMaps {
        return Ok(Vec::new());
    }
    let outer: ArrayOfMaps<_, MapData> = Map::from_map_data(MapData::from_id(id)?)?.try_into()?;
    let slots = (0..outer.len()).map(|slot| outer.get(&slot, 0));
    let filled = slots.filter(|inner| !matches!(inner, Err(MapError::KeyNotFound)));
    filled.map(|inner| Ok(inner?.info()?.id())).collect()
}

fn map_bytes(id: u32) -> Result<u64> {
    let map = MapInfo::from_id(id)?.fd()?;
    field(&format!("/proc/self/fdinfo/{}", map.as_fd().as_raw_fd()), "memlock:")
}

/// Returns the number after `name` in a file of /proc.
pub fn field(path: &str, name: &str) -> Result<u64> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {path}"))?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value.with_context(|| format!("{path} has no {name}"))?.parse()?)
}
