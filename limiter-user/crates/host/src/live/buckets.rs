//! Lists the emptiest buckets, in memory that does not grow with the tables.

use std::{
    cell::OnceCell,
    collections::{BTreeMap, HashMap},
};

use anyhow::{Context, Result, ensure};
use limiter_common::abi::{Entry, MAX_SUB_BUCKETS, Meter, Packet, Rule, Table, UNSET};
use limiter_engine::{
    compile::{Buckets, Metering, Placed},
    report::{Balance, BucketList, Key, ListedBucket},
};

use crate::{
    api::Selection,
    kernel::{self, Pins, State, Words},
};

pub fn list(pins: &Pins, selection: &Selection) -> Result<BucketList> {
    let (generation, state) = pins.live()?;
    let (manifest, metering) = (&generation.manifest, generation.metering()?);
    if let Some(name) = &selection.rule {
        let rule = manifest.rule(name.as_str()).with_context(|| {
            format!("there is no rule named \"{name}\" for packets; `limiter status` lists them")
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
        .map(|(rule, buckets)| (buckets.id, (rule, Lanes::new(&state, &metering, rule, buckets))))
        .collect();

    let (mut emptiest, mut found) = (BTreeMap::new(), 0);
    let mut visit = |key: u64, entry: &Entry| {
        let Some(&(rule, ref lanes)) = limits.get(&entry.rule) else { return };
        let (who, buckets) = (&entry.flow_key, lanes.buckets);
        if selection.address.is_some_and(|prefix| !Key::new(buckets, who).touches(prefix)) {
            return;
        }
        // Only a reload that has just retired the rule takes its cells away.
        let Ok(Held { words, first }) = lanes.of(&who.packet(), Some((key, entry))) else { return };
        if first != Some(key) {
            return;
        }
        let now = kernel::now();
        let balance = Balance::new(buckets, who, metering.in_force(rule, now), &words, now);
        let fullness = (u128::from(balance.balance) << 64) / u128::from(balance.burst.max(1));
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

/// Reads the words that one limit's keys pay from.
pub(super) struct Lanes<'a> {
    state: &'a State,
    buckets: &'a Buckets,
    rule: Rule,
    meter: &'a Meter,
    /// Mapped on first use, which on Linux 6.1 takes milliseconds.
    cells: OnceCell<Result<Words>>,
}

#[derive(Default)]
pub(super) struct Held {
    /// Each lane's entry's, or its cell's until it has one.
    pub words: [u64; MAX_SUB_BUCKETS as usize],
    /// The entry that stands for them all.
    first: Option<u64>,
}

impl<'a> Lanes<'a> {
    pub fn new(
        state: &'a State,
        metering: &'a Metering,
        rule: &Placed,
        buckets: &'a Buckets,
    ) -> Self {
        let meter = &metering.meters[rule.rule_index()];
        Self { state, buckets, rule: rule.entry(), meter, cells: OnceCell::new() }
    }

    /// `at_hand` is an entry that needs no looking up.
    pub fn of(&self, packet: &Packet, at_hand: Option<(u64, &Entry)>) -> Result<Held> {
        let Self { state, rule, meter, .. } = self;
        let (base, mut held) = (rule.hash(packet), Held::default());
        for lane in 0..meter.sub_buckets {
            let key = Rule::sub_bucket_hash(base, lane);
            let entry = match at_hand {
                Some((its_key, entry)) if its_key == key => Some(*entry),
                _ => state.entry(rule.table(), key)?,
            };
            held.first = held.first.or(entry.map(|_| key));
            held.words[lane as usize] = match entry.map_or(UNSET, |entry| entry.tat) {
                UNSET => self.cell(rule.sub_bucket_cell(meter, rule.cell(base, packet), lane))?,
                word => word,
            };
        }
        Ok(held)
    }

    fn cell(&self, index: u32) -> Result<u64> {
        match self.cells.get_or_init(|| self.state.cells(self.buckets)) {
            Ok(cells) => Ok(cells[index as usize].load()),
            Err(error) => anyhow::bail!("{error:#}"),
        }
    }
}
