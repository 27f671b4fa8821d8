//! The manual bans, and the trie that the decision finds them in.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use limiter_common::{ban::deadline, trie::Node};
use limiter_policy::Prefix;
use serde::{Deserialize, Serialize};

use super::trie::{self, Family, Step};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ban {
    /// Monotonic nanoseconds, so that setting the date neither ends a ban nor extends one.
    pub deadline: u64,
    pub since: Timestamp,
    pub by: String,
    pub reason: Option<String>,
    /// Made with `--fleet`, and so lifted when the store no longer has it.
    #[serde(default)]
    pub fleet: bool,
}

impl Ban {
    pub const FOREVER: u64 = u64::MAX;

    /// `time` is `None` for good.
    pub fn deadline(now: u64, time: Option<Duration>) -> u64 {
        let time = time.and_then(|time| time.as_nanos().try_into().ok());
        time.map_or(Self::FOREVER, |time| now.saturating_add(time))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Bans(pub BTreeMap<Prefix, Ban>);

/// Every manual ban of a host.
pub type BanTable = Bans;

impl Bans {
    pub const MOST: usize = 100_000;

    pub fn expire(&mut self, now: u64) {
        self.0.retain(|_, ban| ban.deadline > now);
    }

    /// Where bans nest, an address is banned until the last of them ends.
    pub fn nodes(&self) -> Vec<Node> {
        let mut nodes = vec![Node::default(); Family::BOTH.len()];
        let first_value = nodes.len() as u32;
        nodes.extend(self.0.values().map(|ban| deadline(ban.deadline)));
        for family in Family::BOTH {
            let mut steps = vec![Step { start: 0, value: 0 }];
            // The bans around the one in hand, widest first: where each stops, and the deadline
            // and value that hold inside it.
            let mut around: Vec<(u128, u64, u32)> = Vec::new();
            // Prefixes sort by their first address, and then from wide to narrow.
            let bans = self
                .0
                .iter()
                .zip(first_value..)
                .filter(|((prefix, _), _)| Family::of(prefix.network()) == family);
            for next in bans.map(Some).chain([None]) {
                let span = next.map(|((prefix, _), _)| trie::span(*prefix));
                while let Some((last, ..)) =
                    around.pop_if(|(last, ..)| span.is_none_or(|(first, _)| *last < first))
                {
                    if let Some(after) = last.checked_add(1) {
                        step(&mut steps, after, around.last().map_or(0, |outer| outer.2));
                    }
                }
                if let Some((((_, ban), value), (first, last))) = next.zip(span) {
                    let (until, value) = around
                        .last()
                        .map_or((0, 0), |outer| (outer.1, outer.2))
                        .max((ban.deadline, value));
                    step(&mut steps, first, value);
                    around.push((last, until, value));
                }
            }
            trie::build(&mut nodes, family as usize, &steps).expect("the most bans fit in a trie");
        }
        nodes
    }
}

fn step(steps: &mut Vec<Step>, start: u128, value: u32) {
    steps.pop_if(|last| last.start == start);
    steps.push(Step { start, value });
}

#[cfg(test)]
mod tests {
    use std::net::IpAddr;

    use limiter_common::{ban::manual, packet::Packet};

    use super::*;

    #[test]
    fn an_address_is_banned_until_the_last_ban_around_it_ends() {
        let mut rng = fastrand::Rng::with_seed(3);
        let address = |rng: &mut fastrand::Rng| -> IpAddr {
            let near =
                [0, u128::MAX, u128::MAX / 3][rng.usize(..3)] ^ rng.u128(..) >> rng.u32(..128);
            if rng.bool() {
                IpAddr::V6(near.into())
            } else {
                IpAddr::V4(((near >> 96) as u32).into())
            }
        };
        for _ in 0..300 {
            let mut bans = Bans::default();
            for _ in 0..rng.usize(..30) {
                let address = address(&mut rng);
                let length = rng.u8(..=if address.is_ipv4() { 32 } else { 128 });
                let ban = Ban {
                    deadline: rng.u64(1..10),
                    since: Timestamp::UNIX_EPOCH,
                    by: String::new(),
                    reason: None,
                    fleet: false,
                };
                bans.0.insert(Prefix::new(address, length), ban);
            }
            let nodes = bans.nodes();
            let edges = bans.0.keys().flat_map(|prefix| [prefix.first(), prefix.last()]);
            for source in edges.chain((0..50).map(|_| address(&mut rng))) {
                let ends = if source.is_ipv6() { Packet::IPV6 } else { 0 };
                let packet =
                    Packet { source: trie::halves(trie::key(source)), ends, ..Packet::default() };
                let around = bans.0.iter().filter(|(prefix, _)| prefix.contains(source));
                let expected = around.map(|(_, ban)| ban.deadline).max().unwrap_or(0);
                assert_eq!(
                    manual(|index| nodes.get(index as usize), &packet),
                    expected,
                    "{source} in {bans:?}"
                );
            }
        }
    }
}
