//! Answers questions about all possible packets, by searching the few ways in which they differ.

use std::collections::HashSet;

use limiter_common::abi::kind::Kind;

use super::{rows::Set, trie::Family};

/// The number of sets that one search may try, which is a second or two of work.
const SEARCH_BUDGET: u32 = 30_000_000;

/// All the packets that a policy can tell apart. A packet is a choice of one kind, and of one set
/// from each field of its address family. It matches the rules that are in all of those sets.
#[derive(Default)]
pub struct Space {
    pub kinds: Vec<(Kind, Set)>,
    pub fields: [Vec<Vec<Set>>; 2],
}

#[derive(Debug)]
pub struct SearchTooLong;

impl Space {
    /// Finds more than `most` of the rules in `among` that one packet can match.
    pub fn find_overlap(&self, among: Set, most: usize) -> Result<Option<Set>, SearchTooLong> {
        for family in Family::BOTH {
            let found = self.search(
                family,
                |_| true,
                among,
                SEARCH_BUDGET,
                |set| set.len() > most,
                |_| true,
            )?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Returns whether every packet that matches the rule `inner` also matches `outer`.
    pub fn covers(&self, outer: usize, inner: usize) -> bool {
        let outside: Set = [outer].into_iter().collect();
        !Family::BOTH
            .into_iter()
            .any(|family| self.has_packet_outside(family, |_| true, Some(inner), outside))
    }

    /// Returns whether some packet of these kinds matches `rule`, if one is given, and none of
    /// `others`. Returns true if the search takes too long.
    pub fn has_packet_outside(
        &self,
        family: Family,
        kinds: impl Fn(Kind) -> bool,
        rule: Option<usize>,
        others: Set,
    ) -> bool {
        let wanted: Set = rule.into_iter().collect();
        let viable = |set: &Set| rule.is_none_or(|bit| set.has(bit));
        let found =
            self.search(family, kinds, wanted | others, SEARCH_BUDGET / 300, viable, |set| {
                *set == wanted
            });
        !matches!(found, Ok(None))
    }

    /// Narrows `start` field by field, and returns the first complete set that is `accepted`. A set
    /// that is not `viable` is not narrowed further.
    fn search(
        &self,
        family: Family,
        kinds: impl Fn(Kind) -> bool,
        start: Set,
        mut budget: u32,
        viable: impl Fn(&Set) -> bool,
        accepted: impl Fn(&Set) -> bool,
    ) -> Result<Option<Set>, SearchTooLong> {
        let mut of_kinds: Vec<_> =
            self.kinds.iter().filter(|(kind, _)| kinds(*kind)).map(|(_, set)| *set).collect();
        of_kinds.dedup();
        let fields: Vec<_> = [&of_kinds].into_iter().chain(&self.fields[family as usize]).collect();
        let mut seen = HashSet::new();
        let mut pending = vec![(0, start)];
        while let Some((field, set)) = pending.pop() {
            let Some(choices) = fields.get(field) else {
                match accepted(&set) {
                    true => return Ok(Some(set)),
                    false => continue,
                }
            };
            budget = budget.checked_sub(choices.len() as u32).ok_or(SearchTooLong)?;
            for narrowed in choices.iter().map(|&choice| set & choice).filter(&viable) {
                if seen.insert((field, narrowed)) {
                    // Remembering a set costs far more than trying one.
                    budget = budget.saturating_sub(30);
                    pending.push((field + 1, narrowed));
                }
            }
        }
        Ok(None)
    }
}
