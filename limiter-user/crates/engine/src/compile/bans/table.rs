//! Holds a host's manual bans, one for each prefix and owner.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fmt,
    net::IpAddr,
    ops::RangeInclusive,
    sync::Arc,
};

use limiter_policy::Prefix;
use serde::{Deserialize, Serialize};

use super::{Ban, Bans};

/// Whose ban it is. One owner's ban never replaces another's.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub enum Owner {
    /// The owner of a `ban` without `--owner`. It must sort first, since it starts range queries.
    #[default]
    Operator,
    /// The name given to `--owner`.
    Named(Arc<str>),
    Fleet,
    /// The request rule of this name.
    RequestRule(Arc<str>),
}

impl Owner {
    /// Returns the owner of a ban that was stored without one.
    pub fn implied_by(ban: &Ban) -> Self {
        if ban.fleet { Self::Fleet } else { Self::Operator }
    }

    fn is_request_rule(&self) -> bool {
        matches!(self, Self::RequestRule(_))
    }
}

impl From<String> for Owner {
    fn from(name: String) -> Self {
        match (name.as_str(), name.strip_prefix("rule:")) {
            ("operator", _) => Self::Operator,
            ("fleet", _) => Self::Fleet,
            (_, Some(rule)) => Self::RequestRule(rule.into()),
            (name, None) => Self::Named(name.into()),
        }
    }
}

impl From<Owner> for String {
    fn from(owner: Owner) -> Self {
        owner.to_string()
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Operator => f.write_str("operator"),
            Self::Named(name) => f.write_str(name),
            Self::Fleet => f.write_str("fleet"),
            Self::RequestRule(name) => write!(f, "rule:{name}"),
        }
    }
}

/// One change to one owner's bans.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BanEdit {
    pub owner: Owner,
    pub prefixes: Vec<Prefix>,
    /// The new ban on each of the prefixes, or `None` to lift the owner's bans on them.
    pub ban: Option<Ban>,
}

/// Every manual ban of a host. A ban that has ended stays here until [`expire`](Self::expire).
#[derive(Clone, Debug, Default)]
pub struct BanTable {
    /// Prefixes sort by their first address, and then from wide to narrow.
    bans: BTreeMap<(Prefix, Owner), Arc<Ban>>,
    /// Every prefix length that has been used, so that a search for wider bans tries only these.
    lengths: BTreeSet<u8>,
    /// How many of the bans belong to request rules.
    by_request_rules: usize,
}

type Entry<'a> = (Prefix, &'a Owner, &'a Ban);

impl BanTable {
    pub fn len(&self) -> usize {
        self.bans.len()
    }

    pub fn is_empty(&self) -> bool {
        self.bans.is_empty()
    }

    /// Returns how many more bans `owner` may make. Request rules have a limit of their own, so that
    /// a flood of requests cannot keep an operator from banning.
    pub fn room_for(&self, owner: &Owner) -> usize {
        let by_others = self.len() - self.by_request_rules;
        let used = if owner.is_request_rule() { self.by_request_rules } else { by_others };
        Bans::MOST.saturating_sub(used)
    }

    pub fn get(&self, prefix: Prefix, owner: &Owner) -> Option<&Ban> {
        self.bans.get(&(prefix, owner.clone())).map(Arc::as_ref)
    }

    /// Returns all bans, in the order of their prefixes.
    pub fn iter(&self) -> impl Iterator<Item = Entry<'_>> {
        self.bans.iter().map(|((prefix, owner), ban)| (*prefix, owner, &**ban))
    }

    /// Returns every owner's ban on exactly this prefix.
    pub fn on(&self, prefix: Prefix) -> impl Iterator<Item = Entry<'_>> {
        self.starting_at(prefix).take_while(move |(found, ..)| *found == prefix)
    }

    /// Returns the bans that cover any of `addresses`, in the order of their prefixes.
    pub fn overlapping(
        &self,
        addresses: RangeInclusive<IpAddr>,
    ) -> impl Iterator<Item = Entry<'_>> {
        let (first, last) = addresses.into_inner();
        let starting_before = (self.lengths.iter())
            .map(move |&length| Prefix::new(first, length))
            .take_while(move |wider| wider.first() < first);
        let widest_at_first = (self.lengths.iter())
            .map(|&length| Prefix::new(first, length))
            .find(|prefix| prefix.first() == first)
            .unwrap_or(first.into());
        let starting_inside =
            self.starting_at(widest_at_first).take_while(move |(found, ..)| found.first() <= last);
        starting_before.flat_map(|wider| self.on(wider)).chain(starting_inside)
    }

    fn starting_at(&self, prefix: Prefix) -> impl Iterator<Item = Entry<'_>> {
        let rest = self.bans.range((prefix, Owner::Operator)..);
        rest.map(|((prefix, owner), ban)| (*prefix, owner, &**ban))
    }

    pub fn apply(&mut self, BanEdit { owner, prefixes, ban }: &BanEdit) {
        let (ban, before) = (ban.clone().map(Arc::new), self.len());
        for &prefix in prefixes {
            self.lengths.insert(prefix.length());
            match &ban {
                Some(ban) => self.bans.insert((prefix, owner.clone()), ban.clone()),
                None => self.bans.remove(&(prefix, owner.clone())),
            };
        }
        if owner.is_request_rule() {
            self.by_request_rules = self.by_request_rules + self.len() - before;
        }
    }

    /// Removes the bans that have ended.
    pub fn expire(&mut self, now: u64) {
        let ended = self.bans.extract_if(.., |_, ban| ban.deadline <= now);
        self.by_request_rules -= ended.filter(|((_, owner), _)| owner.is_request_rule()).count();
    }

    /// Returns the fewest edits that make this table from an empty one.
    pub fn to_edits(&self) -> Vec<BanEdit> {
        let mut batches = HashMap::<_, Vec<_>, foldhash::fast::RandomState>::default();
        for (prefix, owner, ban) in self.iter() {
            batches.entry((owner, ban)).or_default().push(prefix);
        }
        let edit = |((owner, ban), prefixes): ((&Owner, &Ban), _)| BanEdit {
            owner: owner.clone(),
            prefixes,
            ban: Some(ban.clone()),
        };
        batches.into_iter().map(edit).collect()
    }

    /// Returns the longest ban on each prefix.
    pub fn longest(&self) -> Bans {
        let mut longest = BTreeMap::<Prefix, Ban>::new();
        for (prefix, _, ban) in self.iter() {
            if longest.get(&prefix).is_none_or(|other| other.deadline < ban.deadline) {
                longest.insert(prefix, ban.clone());
            }
        }
        Bans(longest)
    }
}

impl FromIterator<BanEdit> for BanTable {
    fn from_iter<I: IntoIterator<Item = BanEdit>>(edits: I) -> Self {
        let mut table = Self::default();
        edits.into_iter().for_each(|edit| table.apply(&edit));
        table
    }
}

impl From<Bans> for BanTable {
    fn from(bans: Bans) -> Self {
        let edit = |(prefix, ban)| BanEdit {
            owner: Owner::implied_by(&ban),
            prefixes: vec![prefix],
            ban: Some(ban),
        };
        bans.0.into_iter().map(edit).collect()
    }
}
