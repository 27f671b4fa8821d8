//! Turns a policy into the tables that the decision reads.

mod advice;
mod bans;
mod budget_id;
mod cap;
mod check;
mod classifier;
pub mod digest;
mod family;
mod fields;
mod gauge;
mod lease;
mod manifest;
mod meter;
mod meters;
mod newcomers;
mod parts;
mod placed;
pub mod quota;
mod rows;
mod share;
mod size;
mod space;
mod treatment;
pub mod trie;
mod usage;

use std::{cmp::Reverse, path::Path};

pub use advice::{Warning, advise};
pub use bans::{Ban, BanEdit, BanTable, BanTrie, Bans, Owner};
pub use budget_id::BudgetId;
pub use cap::Cap;
pub use check::Check;
pub use classifier::Classifier;
pub use gauge::{Gauge, Moment};
pub use lease::{Share, Terms};
use limiter_common::abi::{
    Feature, MAX_LIMITS, MAX_RULES, Nat64Prefix, Tables, rule_index, trie::Node,
};
use limiter_policy::{Bundle, Effect, Per, Policy, Rule};
pub use manifest::Manifest;
pub use meters::{Metering, Schedules};
pub use newcomers::newcomer_capacity;
pub use placed::{Buckets, Placed, Role, Varies};
use rows::Set;
pub use size::TableSize;
use space::Space;
pub use usage::{Usage, Usages};

/// A policy that is well written and still cannot be loaded.
#[derive(Debug, PartialEq, Eq)]
pub struct Overreach {
    pub line: usize,
    pub message: String,
    pub remedy: String,
}

impl std::fmt::Display for Overreach {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "line {}: {}; {}", self.line, self.message, self.remedy)
    }
}

impl std::error::Error for Overreach {}

/// A policy with its classifier. A [`Manifest`] adds what ties it to the state in the maps.
pub struct Compiled {
    pub policy: Policy,
    /// The optional fields that some rule asks about, as bits.
    pub fields: u32,
    /// Of the files that it was read from, if it was.
    pub digest: u64,
    pub text_digest: u64,
    pub nodes: Vec<Node>,
    tables: Box<Tables>,
    /// Each rule's bit, in the policy's order, and then their parts'.
    bits: Vec<usize>,
    space: Space,
}

impl Compiled {
    /// Reads a policy file and its lists.
    pub fn read(path: &Path) -> Result<(Self, Bundle), limiter_policy::Error> {
        let (policy, bundle) = Bundle::read(path)?;
        Ok((Self::blaming(policy, &bundle)?, bundle))
    }

    pub fn from_bundle(bundle: &Bundle) -> Result<Self, limiter_policy::Error> {
        Self::blaming(bundle.parse()?, bundle)
    }

    /// `policy` was read from `bundle`, whose lines take the blame if it cannot be loaded.
    pub fn blaming(policy: Policy, bundle: &Bundle) -> Result<Self, limiter_policy::Error> {
        Self::new(policy)
            .map(|compiled| Self {
                digest: digest::of_bundle(bundle),
                text_digest: digest::of_text(&bundle.text),
                ..compiled
            })
            .map_err(|over| {
                limiter_policy::Error::at(
                    &bundle.file_name,
                    &bundle.text,
                    over.line,
                    over.message,
                    over.remedy,
                )
            })
    }

    pub fn new(policy: Policy) -> Result<Self, Overreach> {
        let blame_last = |message: String, remedy: &str| Overreach {
            line: policy.rules.last().map_or(1, |rule| rule.line),
            message,
            remedy: remedy.into(),
        };
        let pieces = parts::pieces(&policy.rules);
        if pieces.len() > MAX_RULES {
            let message = format!(
                "more than {MAX_RULES} rules, counting one more for each reserve and two for each that challenges or rejects"
            );
            return Err(blame_last(message, "join rules by listing their ports"));
        }
        let parts = &pieces[policy.rules.len()..];
        if let Some(rule) =
            policy.rules.iter().find(|rule| parts.iter().any(|part| part.rule.name == rule.name))
        {
            let message = format!("a part of another rule is already named \"{}\"", rule.name);
            return Err(Overreach { line: rule.line, message, remedy: "rename this one".into() });
        }
        let mut order: Vec<_> = (0..pieces.len()).collect();
        order.sort_by_key(|&index| rank(&pieces[index].rule));
        let mut bits = vec![0; order.len()];
        for (bit, &index) in order.iter().enumerate() {
            bits[index] = bit;
        }
        let ranked: Vec<_> = order.iter().map(|&index| &pieces[index]).collect();
        let rules: Vec<&Rule> = ranked.iter().map(|piece| &*piece.rule).collect();
        let those = |wanted: fn(&Effect) -> bool| Set::of(&rules, |rule| wanted(&rule.effect));
        let limits = those(|effect| matches!(effect, Effect::Limit(_)));

        let words = rules.len().div_ceil(64);
        let mut tables = bytemuck::zeroed_box::<Tables>();
        tables.row_len = words as u32;
        tables.allows = those(|effect| matches!(effect, Effect::Allow)).0;
        tables.filters = those(|effect| !matches!(effect, Effect::Limit(_))).0;
        let fields = fields::fill(&ranked, &mut tables).map_err(|full| {
            blame_last(
                full.to_string(),
                "use fewer rules with lists that overlap, or shorter lists",
            )
        })?;

        let mut features = fields.used;
        // The well-known prefix comes first, and the program has that one built in.
        for (named, (address, length)) in
            tables.nat64_prefixes.iter_mut().zip(policy.nat64().prefixes().skip(1))
        {
            let [high, low] = trie::halves(address.to_bits());
            *named = Nat64Prefix { high, middle: (low >> 32) as u32, length: length.into() };
            features |= Feature::Nat64Prefixes as u32;
        }

        match fields.space.crowd(limits, MAX_LIMITS) {
            Ok(None) => {}
            Ok(Some(crowd)) => return Err(crowded(crowd.iter().map(|bit| rules[bit]).collect())),
            Err(space::TooIntricate) => {
                let message = format!(
                    "the limits overlap in too many ways to prove that no packet meets more than {MAX_LIMITS}"
                );
                return Err(blame_last(
                    message,
                    "give more of them ports or protocols of their own",
                ));
            }
        }
        drop(pieces);
        treatment::check(&policy.rules)?;
        family::check(&policy.rules, &bits, &fields.space)?;
        Ok(Self {
            policy,
            digest: 0,
            text_digest: 0,
            fields: features,
            nodes: fields.nodes,
            tables,
            bits,
            space: fields.space,
        })
    }

    pub fn classifier(&self, manifest: &Manifest) -> Classifier {
        Classifier { fields: self.fields, tables: self.tables(manifest), nodes: self.nodes.clone() }
    }

    /// The tables to load, with each rule bound to its counters and buckets.
    pub fn tables(&self, manifest: &Manifest) -> Box<Tables> {
        let mut tables = bytemuck::zeroed_box::<Tables>();
        bytemuck::bytes_of_mut(&mut *tables).copy_from_slice(bytemuck::bytes_of(&*self.tables));
        for rule in &manifest.rules {
            tables.rules[rule.rule_index()] = rule.entry();
        }
        for rule in manifest.written() {
            tables.actions[rule.slot as usize] = manifest.treatment(rule);
        }
        tables
    }
}

fn rule_index_of(bit: usize) -> usize {
    rule_index(bit / 64, 1 << (bit % 64))
}

/// Allows, denies, then limits from the narrowest to the widest, and children before parents.
fn rank(rule: &Rule) -> impl Ord + use<> {
    let detail = |per: Per| {
        let parts =
            [per.destination, per.port, per.source_port].into_iter().filter(|&part| part).count();
        (per.source.map(|lengths| (lengths.v4, lengths.v6)), parts)
    };
    match &rule.effect {
        Effect::Allow => (0, None),
        Effect::Deny(_) => (1, None),
        Effect::Limit(limit) => (2, Some(Reverse((detail(limit.per), limit.parent.is_some())))),
    }
}

fn crowded(mut rules: Vec<&Rule>) -> Overreach {
    rules.sort_by_key(|rule| rule.line);
    let names: Vec<_> =
        rules.iter().take(MAX_LIMITS + 1).map(|rule| format!("\"{}\"", rule.name)).collect();
    Overreach {
        line: rules[MAX_LIMITS].line,
        message: format!(
            "one packet can match more than {MAX_LIMITS} limits: {}",
            names.join(", ")
        ),
        remedy: "narrow one of them by protocol, port or address, or remove it".into(),
    }
}
