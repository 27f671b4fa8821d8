//! Lists the emptiest buckets, in memory that does not grow with the tables.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use limiter_common::{
    layout::{Entry, Table, UNSET},
    packet::Packet,
};

use crate::{
    api::Selection,
    compile::{Buckets, Placed},
    kernel::{self, Pins, State},
    report::{Balance, BucketList, Key, ListedBucket},
};

pub fn list(pins: &Pins, selection: &Selection) -> Result<BucketList> {
    let (generation, state) = pins.live()?;
    let (manifest, meters) = (&generation.manifest, generation.meters()?);
    if let Some(name) = &selection.rule {
        let rule = manifest.rule(name.as_str()).with_context(|| {
            format!("there is no rule named \"{name}\"; `limiter status` lists them")
        })?;
        ensure!(rule.buckets.is_some(), "\"{name}\" is not a limit, so it has no buckets");
    }
    // Entries of retired rules stay until they are evicted, and are in nobody's way.
    let limits: HashMap<_, _> = manifest
        .limits()
        .filter(|(rule, _)| {
            selection
                .rule
                .as_ref()
                .is_none_or(|name| *name == rule.name || *name == manifest.whole(rule).name)
        })
        .map(|limit| (limit.1.id, limit))
        .collect();

    let (mut emptiest, mut found) = (BTreeMap::new(), 0);
    let mut visit = |key: u64, entry: &Entry| {
        let Some(&(rule, buckets)) = limits.get(&entry.rule) else { return };
        let Entry { who, .. } = entry;
        if selection.address.is_some_and(|prefix| !Key::new(buckets, who).touches(prefix)) {
            return;
        }
        let packet = Packet { ends: who.ends, ..Packet::default() };
        // Only a reload that has just retired the rule takes its cells away.
        let Ok(word) = word(&state, (rule, buckets), key, Some(entry), &packet) else { return };
        let balance = Balance::new(buckets, who, &meters[rule.seat()], word, kernel::now());
        let fullness = (u128::from(balance.balance) << 64) / u128::from(balance.burst);
        found += 1;
        emptiest.insert((fullness, rule.bit, balance.key.source, key), (rule, balance));
        if emptiest.len() > selection.limit as usize {
            emptiest.pop_last();
        }
    };
    state.entries(Table::Services, &mut visit)?;
    state.entries(Table::Sources, &mut visit)?;
    let listed = |(rule, balance): (&Placed, _)| ListedBucket { rule: rule.name.clone(), balance };
    let buckets: Vec<_> = emptiest.into_values().map(listed).collect();
    Ok(BucketList { more: found - buckets.len() as u64, buckets })
}

/// The word that a key pays from: its entry's, or its cell's until it has one of its own.
pub(super) fn word(
    state: &State,
    (rule, buckets): (&Placed, &Buckets),
    key: u64,
    entry: Option<&Entry>,
    packet: &Packet,
) -> Result<u64> {
    Ok(match entry.map_or(UNSET, |entry| entry.word) {
        UNSET => state.cells(buckets)?[rule.entry().cell(key, packet) as usize].load(),
        word => word,
    })
}
