//! Ties a policy's rules to counters and buckets, and carries those ties across a reload.

use std::collections::BTreeSet;

use limiter_common::abi::{SLOTS, Switches, Table};
use limiter_policy::{Effect, Limit, Mode, RuleName};
use serde::{Deserialize, Serialize};

use super::{
    Buckets, Compiled, Gauge, Placed, Role, Share, TableSize, Varies, digest, family, parts,
    placed::own_cells, rows::Set,
};

/// The rules that get cells at full size. More than this many share the same memory.
const FULL_SIZE_ARRAYS: u32 = 16;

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
    /// Whether the policy has request rules, of which only the daemon knows more.
    #[serde(default)]
    pub has_requests: bool,
}

impl Manifest {
    /// Places a policy after `live`. `loaded` are all the versions whose programs may still run,
    /// and nothing of theirs is given away. Start-up is a reload from nothing.
    pub fn plan(
        compiled: &Compiled,
        live: Option<&Self>,
        loaded: &[&Self],
        table_size: TableSize,
        mut secret: impl FnMut(&RuleName) -> u64,
    ) -> Option<Self> {
        let held = || loaded.iter().flat_map(|manifest| &manifest.rules);
        let mut slots = free(held().map(|rule| rule.slot));
        let mut cell_arrays = free(held().filter_map(|rule| Some(rule.buckets?.cell_array)));
        let mut last_id = loaded.iter().map(|manifest| manifest.last_id).max().unwrap_or(0);
        let hashed = |effect: &Effect| matches!(effect, Effect::Limit(limit) if own_cells(limit.per).is_none());
        let pieces = parts::pieces(&compiled.policy.rules);
        let sharing = pieces.iter().filter(|piece| hashed(&piece.rule.effect)).count() as u32;
        let hashed_cells = 4 * table_size.entries(Table::Sources)
            / sharing.div_ceil(FULL_SIZE_ARRAYS).next_power_of_two();

        let mut rules = Vec::<Placed>::new();
        for (&parts::Piece { ref rule, parent, purpose }, &bit) in pieces.iter().zip(&compiled.bits)
        {
            let before = live.and_then(|live| live.rule(rule.name.as_str()));
            let limit = rule.limit();
            let role = match rule.effect {
                Effect::Allow => Role::Allow,
                Effect::Deny(_) => Role::Deny,
                Effect::Limit(_) => Role::Limit,
            };
            let carried = |limit: &Limit| {
                let kept = before?.buckets.filter(|kept| kept.per == limit.per)?;
                Some(Buckets { gauge: kept.gauge.carry(limit)?, ban: limit.ban, ..kept })
            };
            let buckets = match limit.map(|limit| (limit, carried(limit))) {
                None => None,
                Some((_, Some(carried))) => Some(carried),
                Some((limit @ &Limit { per, ban, .. }, None)) => {
                    last_id += 1;
                    let gauge = Gauge::new(limit);
                    Some(Buckets {
                        id: last_id,
                        salt: secret(&rule.name) | 1,
                        cell_array: cell_arrays.next()?,
                        cells: own_cells(per)
                            .map_or(hashed_cells, |keys| keys * gauge.most_lanes()),
                        per,
                        gauge,
                        ban,
                    })
                }
            };
            let reserve = parent.and_then(|parent| pieces[parent].rule.limit()?.reserve);
            let percent = 100 - reserve.unwrap_or(0);
            let kept = parent
                .map(|parent| &rules[parent])
                .or(before.filter(|before| before.parent.is_none()));
            let slot = kept.map(|kept| kept.slot).or_else(|| slots.next())?;
            rules.push(Placed {
                name: rule.name.clone(),
                role,
                mode: rule.mode(),
                description: rule.describe(),
                digest: digest::of_addresses(rule),
                parent,
                purpose: purpose.bits(),
                action: rule.action.clone(),
                asks_socket: rule.matches.asks_socket(),
                bit,
                slot,
                buckets,
                varies: limit.and_then(|limit| varies(limit, percent)),
                percent,
                borrows_from: limit.and_then(|limit| limit.parent.clone()),
                headroom: family::headroom(&compiled.policy.rules, rule),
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
            has_requests: !compiled.policy.requests.rules.is_empty(),
        })
    }

    /// A first load, with salts that are the same every time.
    pub fn seeded(compiled: &Compiled, table_size: TableSize) -> Self {
        let mut rng = fastrand::Rng::with_seed(0);
        Self::plan(compiled, None, &[], table_size, |_| rng.u64(..))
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

fn varies(limit: &Limit, percent: u8) -> Option<Varies> {
    let part = |share: Share| share.part(percent, limit.rate.unit, limit.cost);
    let leased = |fallback| Varies::Leased(Share::of_fallback(fallback).map(part));
    let adaptive = limit.adaptive.as_ref().map(|it| Varies::Adaptive { floor: it.floor });
    limit.fleet.map(leased).or(adaptive).or_else(|| limit.calendar.clone().map(Varies::Calendar))
}

fn free(taken: impl Iterator<Item = u32>) -> impl Iterator<Item = u32> {
    let taken: BTreeSet<_> = taken.collect();
    (0..SLOTS as u32).filter(move |place| !taken.contains(place))
}
