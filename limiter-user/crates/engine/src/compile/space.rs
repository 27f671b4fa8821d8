//! Questions about all possible packets, answered by searching the few ways in which they differ.

use std::collections::HashSet;

use limiter_common::abi::kind::Kind;

use super::{rows::Set, trie::Family};

/// Sets that one search may try: a second or two of work.
const PATIENCE: u32 = 30_000_000;

/// A packet is one choice of a kind, and of a set from each of its family's fields. It matches
/// the rules that are in all of them.
#[derive(Default)]
pub struct Space {
    pub kinds: Vec<(Kind, Set)>,
    pub fields: [Vec<Vec<Set>>; 2],
}

#[derive(Debug)]
pub struct TooIntricate;

impl Space {
    /// More than `most` of the rules in `among` that one packet matches.
    pub fn crowd(&self, among: Set, most: usize) -> Result<Option<Set>, TooIntricate> {
        for family in Family::BOTH {
            let found =
                self.search(family, |_| true, among, PATIENCE, |set| set.len() > most, |_| true)?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }

    /// Whether every packet that matches the rule `inner` matches `outer` too.
    pub fn covers(&self, outer: usize, inner: usize) -> bool {
        let outside: Set = [outer].into_iter().collect();
        !Family::BOTH.into_iter().any(|family| self.escapes(family, |_| true, Some(inner), outside))
    }

    /// Whether some packet of these kinds matches `rule`, if one is given, and none of `others`.
    /// Where that takes too long to tell, assumes so.
    pub fn escapes(
        &self,
        family: Family,
        kinds: impl Fn(Kind) -> bool,
        rule: Option<usize>,
        others: Set,
    ) -> bool {
        let wanted: Set = rule.into_iter().collect();
        let alive = |set: &Set| rule.is_none_or(|bit| set.has(bit));
        let found = self
            .search(family, kinds, wanted | others, PATIENCE / 300, alive, |set| *set == wanted);
        !matches!(found, Ok(None))
    }

    /// Narrows `start` field by field, giving up on sets that are not `alive`.
    fn search(
        &self,
        family: Family,
        kinds: impl Fn(Kind) -> bool,
        start: Set,
        mut patience: u32,
        alive: impl Fn(&Set) -> bool,
        accepted: impl Fn(&Set) -> bool,
    ) -> Result<Option<Set>, TooIntricate> {
        let mut of_kinds: Vec<_> =
            self.kinds.iter().filter(|(kind, _)| kinds(*kind)).map(|(_, set)| *set).collect();
        of_kinds.dedup();
        let fields: Vec<_> = [&of_kinds].into_iter().chain(&self.fields[family as usize]).collect();
        let mut seen = HashSet::new();
        let mut open = vec![(0, start)];
        while let Some((field, set)) = open.pop() {
            let Some(choices) = fields.get(field) else {
                match accepted(&set) {
                    true => return Ok(Some(set)),
                    false => continue,
                }
            };
            patience = patience.checked_sub(choices.len() as u32).ok_or(TooIntricate)?;
            for narrowed in choices.iter().map(|&choice| set & choice).filter(&alive) {
                if seen.insert((field, narrowed)) {
                    // Remembering a set costs far more than trying one.
                    patience = patience.saturating_sub(30);
                    open.push((field + 1, narrowed));
                }
            }
        }
        Ok(None)
    }
}
