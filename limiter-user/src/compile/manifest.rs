//! Ties a policy's rules to counters and buckets, and carries those ties across a reload.

use std::collections::BTreeSet;

use limiter_common::{
    bucket::Meter,
    layout::{Meters, SLOTS, Switches, Table},
};
use serde::{Deserialize, Serialize};

use super::{
    Buckets, Cap, Compiled, Placed, Role, TableSize, digest, meter, parts, placed::own_cells,
    rows::Set,
};
use crate::policy::{Effect, Limit, Mode, Rate};

/// The rules that get cells at full size. More than this many share the same memory.
const FULL_SHELVES: u32 = 16;

/// One loaded version of the policy. It is pinned beside its program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub generation: u32,
    /// Of the policy's text and lists.
    pub digest: u64,
    /// Of its text alone.
    pub text_digest: u64,
    /// As [`Compiled::fields`].
    pub fields: u32,
    pub table_size: TableSize,
    /// The highest id given out so far.
    pub last_id: u32,
    /// In the policy's order, and then their parts.
    pub rules: Vec<Placed>,
}

impl Manifest {
    /// Places a policy after `live`. `loaded` are all the versions whose programs may still run,
    /// and nothing of theirs is given away. Start-up is a reload from nothing.
    pub fn plan(
        compiled: &Compiled,
        live: Option<&Self>,
        loaded: &[&Self],
        table_size: TableSize,
        mut secret: impl FnMut() -> u64,
    ) -> Option<Self> {
        let held = || loaded.iter().flat_map(|manifest| &manifest.rules);
        let mut slots = free(held().map(|rule| rule.slot));
        let mut shelves = free(held().filter_map(|rule| Some(rule.buckets?.shelf)));
        let mut last_id = loaded.iter().map(|manifest| manifest.last_id).max().unwrap_or(0);
        let hashed = |effect: &Effect| matches!(effect, Effect::Limit(limit) if own_cells(limit.per).is_none());
        let pieces = parts::pieces(&compiled.policy.rules);
        let sharing = pieces.iter().filter(|piece| hashed(&piece.rule.effect)).count() as u32;
        let hashed_cells = 4 * table_size.entries(Table::Sources)
            / sharing.div_ceil(FULL_SHELVES).next_power_of_two();

        let mut rules = Vec::<Placed>::new();
        for (&parts::Piece { ref rule, parent, purpose }, &bit) in pieces.iter().zip(&compiled.bits)
        {
            let before = live.and_then(|live| live.rule(rule.name.as_str()));
            let (role, mode, limit) = match &rule.effect {
                Effect::Allow => (Role::Allow, Mode::Enforce, None),
                Effect::Deny(mode) => (Role::Deny, *mode, None),
                Effect::Limit(limit) => (Role::Limit, limit.mode, Some(limit)),
            };
            let buckets = match (limit, before.and_then(|before| before.buckets)) {
                (None, _) => None,
                (Some(limit), Some(kept)) if kept.can_serve(limit) => {
                    Some(Buckets { rate: limit.rate, burst: limit.burst, ban: limit.ban, ..kept })
                }
                (Some(&Limit { per, rate, burst, ban, .. }), _) => {
                    last_id += 1;
                    let (shelf, cells) = (shelves.next()?, own_cells(per).unwrap_or(hashed_cells));
                    Some(Buckets {
                        id: last_id,
                        salt: secret() | 1,
                        shelf,
                        cells,
                        token: meter::token(rate),
                        per,
                        rate,
                        burst,
                        ban,
                    })
                }
            };
            let kept = parent
                .map(|parent| &rules[parent])
                .or(before.filter(|before| before.parent.is_none()));
            let slot = kept.map(|kept| kept.slot).or_else(|| slots.next())?;
            rules.push(Placed {
                name: rule.name.clone(),
                role,
                mode,
                description: rule.describe(),
                digest: digest::of_addresses(rule),
                parent,
                purpose,
                asks_socket: rule.matches.asks_socket(),
                bit,
                slot,
                buckets,
            });
        }
        let generation = loaded.iter().map(|manifest| manifest.generation).max().unwrap_or(0) + 1;
        Some(Self {
            generation,
            digest: compiled.digest,
            text_digest: compiled.text_digest,
            fields: compiled.fields,
            table_size,
            last_id,
            rules,
        })
    }

    /// A first load, with salts that are the same every time.
    pub fn seeded(compiled: &Compiled, table_size: TableSize) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        Self::plan(compiled, None, &[], table_size, || rng.u64(..))
            .expect("one policy fits in the slots")
    }

    /// The rules that the policy itself has.
    pub fn written(&self) -> impl Iterator<Item = &Placed> {
        self.rules.iter().filter(|rule| rule.parent.is_none())
    }

    /// The rule that this is, or is a part of.
    pub fn whole<'a>(&'a self, rule: &'a Placed) -> &'a Placed {
        rule.parent.map_or(rule, |parent| &self.rules[parent])
    }

    pub fn rule(&self, name: &str) -> Option<&Placed> {
        self.rules.iter().find(|rule| rule.name.as_str() == name)
    }

    pub fn limits(&self) -> impl Iterator<Item = (&Placed, &Buckets)> {
        self.rules.iter().filter_map(|rule| Some((rule, rule.buckets.as_ref()?)))
    }

    pub fn limit(&self, id: u32) -> Option<(&Placed, &Buckets)> {
        self.limits().find(|(_, buckets)| buckets.id == id)
    }

    /// Each limit's meter, its line going on from where the earlier one stands `now`.
    pub fn meters(&self, earlier: Option<(&Self, &Meters)>, now: u64) -> Box<Meters> {
        let mut meters = bytemuck::zeroed_box::<Meters>();
        for (rule, buckets) in self.limits() {
            let (origin, base) = match earlier
                .and_then(|(manifest, meters)| manifest.meter_of(buckets.id, meters))
            {
                Some((rate, old)) if rate == buckets.rate => (old.origin, old.base),
                Some((_, old)) => (now.max(old.origin), old.level(now)),
                None => (now, 0),
            };
            meters[rule.seat()] =
                meter::meter(buckets.rate, buckets.burst, buckets.token, origin, base);
        }
        meters
    }

    /// Lifts each line to where the earlier one stands, once the earlier program has stopped. A
    /// faster line ran ahead during the swap, and the buckets that it touched would owe the gap.
    pub fn catch_up(&self, meters: &mut Meters, earlier: (&Self, &Meters), now: u64) {
        for (rule, buckets) in self.limits() {
            if let Some((_, old)) = earlier.0.meter_of(buckets.id, earlier.1) {
                let meter = &mut meters[rule.seat()];
                meter.base += old.level(now).saturating_sub(meter.level(now));
            }
        }
    }

    fn meter_of(&self, id: u32, meters: &Meters) -> Option<(Rate, Meter)> {
        self.limit(id).map(|(rule, buckets)| (buckets.rate, meters[rule.seat()]))
    }

    /// The limits whose bursts are smaller than they were in any of `earlier`.
    pub fn caps(&self, meters: &Meters, earlier: &[&Self], now: u64) -> Vec<(Buckets, Cap)> {
        let shrank = |new: &Buckets| {
            earlier.iter().filter_map(|old| old.limit(new.id)).any(|(_, old)| old.burst > new.burst)
        };
        let shrunk = self.limits().filter(|(_, buckets)| shrank(buckets));
        shrunk.map(|(rule, buckets)| (*buckets, Cap::new(meters[rule.seat()], now))).collect()
    }

    /// `switches` with the muted rules set: those in shadow, and those that are `disabled`.
    pub fn mute(&self, switches: Switches, disabled: impl Fn(&Placed) -> bool) -> Switches {
        let those = |wanted: &dyn Fn(&Placed) -> bool| -> Set {
            self.rules
                .iter()
                .filter(|rule| rule.role != Role::Allow && wanted(self.whole(rule)))
                .map(|rule| rule.bit)
                .collect()
        };
        let disabled = those(&disabled);
        Switches {
            epoch: u64::from(self.generation) << 32
                | u64::from((switches.epoch as u32).wrapping_add(1)),
            muted: (disabled | those(&|rule| rule.mode == Mode::Shadow)).0,
            disabled: disabled.0,
            ..switches
        }
    }
}

fn free(taken: impl Iterator<Item = u32>) -> impl Iterator<Item = u32> {
    let taken: BTreeSet<_> = taken.collect();
    (0..SLOTS as u32).filter(move |place| !taken.contains(place))
}
