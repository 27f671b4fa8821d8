//! The limits that a rule brings with it. They are limits like any other, and share its counters.

use std::borrow::Cow;

use limiter_common::layout;

use crate::policy::{Effect, Limit, Only, Per, PrefixLengths, Rate, Rule};

/// A rule as the decision has it: one of the policy's, or a part of one.
pub struct Piece<'a> {
    pub rule: Cow<'a, Rule>,
    /// For a part, its rule's place in the policy.
    pub parent: Option<usize>,
    /// Those of [`layout::Rule`]'s flags that say what it is for.
    pub purpose: u32,
}

impl Piece<'_> {
    /// The unreserved part of a limit, which known clients are spared.
    pub fn is_for_strangers(&self) -> bool {
        self.parent.is_some() && self.purpose & layout::Rule::RESERVES != 0
    }
}

/// The rules in their order, and then all their parts.
pub fn pieces(rules: &[Rule]) -> Vec<Piece<'_>> {
    let (mut whole, mut parts) = (Vec::new(), Vec::new());
    for (index, rule) in rules.iter().enumerate() {
        let mut purpose = 0;
        if let Effect::Limit(limit) = &rule.effect {
            purpose |= limit.challenge.map_or(0, |_| layout::Rule::CHALLENGES)
                | limit.reserve.map_or(0, |_| layout::Rule::RESERVES);
            if rule.matches.only == Some(Only::NewConnections) {
                purpose |= layout::Rule::SYNS;
            }
            let mut part = |name, part: Limit, purpose| {
                let limit = Limit { mode: limit.mode, ..part };
                let rule = Rule {
                    name: rule.name.part(name),
                    line: rule.line,
                    matches: rule.matches.clone(),
                    effect: Effect::Limit(limit),
                };
                parts.push(Piece {
                    rule: Cow::Owned(rule),
                    parent: Some(index),
                    purpose: purpose | layout::Rule::PART,
                });
            };
            // Everybody pays the whole limit, and strangers pay this too.
            if let Some(percent) = limit.reserve {
                part("unreserved", share(limit, 100 - percent), purpose);
            }
            if let Some(challenge) = limit.challenge {
                let per_prefix = Per { source: Some(PrefixLengths::PREFIX), ..Per::default() };
                let answers = |per, (rate, burst)| Limit { per, ..Limit::new(rate, burst) };
                let purpose = layout::Rule::ANSWERS;
                part("answers per prefix", answers(per_prefix, challenge.per_prefix), purpose);
                part("answers", answers(Per::default(), challenge.total), purpose);
            }
        }
        whole.push(Piece { rule: Cow::Borrowed(rule), parent: None, purpose });
    }
    whole.extend(parts);
    whole
}

fn share(limit: &Limit, percent: u8) -> Limit {
    let Limit { rate, burst, .. } = *limit;
    let least = burst.min(rate.unit.least_burst() * u64::from(limit.cost));
    let burst = ((u128::from(burst) * u128::from(percent) / 100) as u64).max(least);
    let (amount, period) = match limit.algorithm.is_bucket() {
        true => (u128::from(rate.amount) * u128::from(percent), u128::from(rate.period_ns) * 100),
        false => (burst.into(), rate.period_ns.into()),
    };
    // Only a rate written with twenty digits loses anything here.
    let excess = (u128::BITS - amount.max(period).leading_zeros()).saturating_sub(64);
    let rate = Rate {
        amount: ((amount >> excess) as u64).max(1),
        period_ns: ((period >> excess) as u64).max(1),
        ..rate
    };
    Limit { rate, burst, reserve: None, known: None, challenge: None, ..limit.clone() }
}
