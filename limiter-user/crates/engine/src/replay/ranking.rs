//! Counts packets by source in bounded memory: exactly while they fit, and the heaviest after.
//!
//! This is lossy counting. A full table forgets its lighter half, and a newcomer is ranked as if
//! it had been the heaviest of the forgotten, so a heavy source gets in however late it starts.

use std::{
    cmp::Reverse,
    hash::{Hash, Hasher},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use foldhash::HashMap;
use limiter_common::packet::Packet;
use limiter_policy::Prefix;

use crate::capture::Record;

/// With more room than this, a spoofed flood would miss the CPU's cache on every packet.
const MOST_ROOM: usize = 25_000;

/// An IPv4 address or an IPv6 /64: what `per = "source"` counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source {
    ipv6: bool,
    bits: u64,
}

impl Hash for Source {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        hasher.write_u64(self.bits);
    }
}

impl Source {
    pub fn of_packet(packet: &Packet) -> Self {
        Self { ipv6: packet.family() == 1, bits: packet.source[0] }
    }

    pub fn of_record(record: &Record) -> Option<Self> {
        Some(match record.addresses()?.0 {
            IpAddr::V4(v4) => Self { ipv6: false, bits: u64::from(v4.to_bits()) << 32 },
            IpAddr::V6(v6) => Self { ipv6: true, bits: (v6.to_bits() >> 64) as u64 },
        })
    }
}

impl From<Source> for Prefix {
    fn from(Source { ipv6, bits }: Source) -> Self {
        match ipv6 {
            true => Self::new(Ipv6Addr::from(u128::from(bits) << 64).into(), 64),
            false => Self::new(Ipv4Addr::from((bits >> 32) as u32).into(), 32),
        }
    }
}

/// Keeps `N` counts for each source.
pub struct Ranking<const N: usize> {
    rows: HashMap<Source, Row<N>>,
    room: usize,
    /// No source that is not in `rows` has more packets than this.
    floor: u64,
}

struct Row<const N: usize> {
    counts: [u64; N],
    /// The most packets that the source can have, forgotten ones included.
    ceiling: u64,
}

impl<const N: usize> Ranking<N> {
    pub fn new(room: usize) -> Self {
        Self { rows: HashMap::default(), room: room.min(MOST_ROOM), floor: 0 }
    }

    #[inline]
    pub fn count(&mut self, source: Source, column: usize) {
        let row = self.rows.entry(source).or_insert(Row { counts: [0; N], ceiling: self.floor });
        row.counts[column] += 1;
        row.ceiling += 1;
        if self.rows.len() > self.room {
            self.forget();
        }
    }

    /// Ties all go, so that the hash's seed has no say in who stays.
    #[cold]
    fn forget(&mut self) {
        let mut ceilings: Vec<_> = self.rows.values().map(|row| row.ceiling).collect();
        self.floor = *ceilings.select_nth_unstable(self.room / 2).1;
        // Removing rows in place would leave tombstones, which slow the map and then grow it.
        let kept: Vec<_> = self.rows.drain().filter(|(_, row)| row.ceiling > self.floor).collect();
        self.rows.extend(kept);
    }

    /// The most by which a count can be too low. Zero while the table is exact.
    pub fn undercount(&self) -> u64 {
        self.floor
    }

    /// How many sources there were; at least this many, once some are forgotten.
    pub fn seen(&self) -> usize {
        if self.floor == 0 { self.rows.len() } else { self.room + 1 }
    }

    /// The sources that weigh anything, heaviest first.
    pub fn ranked(&self, weight: impl Fn([u64; N]) -> u64) -> Vec<(Source, [u64; N])> {
        let rows = self.rows.iter().map(|(&source, row)| (source, row.counts));
        let mut rows: Vec<_> = rows.filter(|&(_, counts)| weight(counts) > 0).collect();
        rows.sort_unstable_by_key(|&(source, counts)| (Reverse(weight(counts)), source));
        rows
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn counts_stay_within_the_stated_undercount() {
        let mut rng = fastrand::Rng::with_seed(1);
        for spread in [6, 10, 20] {
            let (mut ranking, mut truth) = (Ranking::<1>::new(64), BTreeMap::new());
            for _ in 0..50_000 {
                let bits = rng.u64(..1 << spread) >> rng.u32(..spread);
                ranking.count(Source { ipv6: true, bits }, 0);
                *truth.entry(bits).or_insert(0) += 1;
                assert!(ranking.rows.len() <= 64);
            }
            let slack = ranking.undercount();
            assert_eq!(slack == 0, truth.len() <= 64);
            assert!(slack <= 50_000 / 32);
            for (bits, sent) in truth {
                let row = ranking.rows.get(&Source { ipv6: true, bits });
                let counted = row.map_or(0, |row| row.counts[0]);
                assert!((counted..=counted + slack).contains(&sent));
            }
        }
    }
}
