//! The limits that a rule brings with it. They are limits like any other, and share its counters.

use std::borrow::Cow;

use limiter_common::layout;

use crate::policy::{Effect, Limit, Only, Per, PrefixLengths, Rate, Rule, Unit};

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
            let mut part = |name, per, (rate, burst), purpose| {
                let limit = Limit {
                    per,
                    rate,
                    burst,
                    mode: limit.mode,
                    ban: None,
                    reserve: None,
                    known: None,
                    challenge: None,
                };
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
                part("unreserved", limit.per, share(limit, 100 - percent), purpose);
            }
            if let Some(challenge) = limit.challenge {
                let per_prefix = Per { source: Some(PrefixLengths::PREFIX), ..Per::default() };
                part("answers per prefix", per_prefix, challenge.per_prefix, layout::Rule::ANSWERS);
                part("answers", Per::default(), challenge.total, layout::Rule::ANSWERS);
            }
        }
        whole.push(Piece { rule: Cow::Borrowed(rule), parent: None, purpose });
    }
    whole.extend(parts);
    whole
}

fn share(&Limit { rate, burst, .. }: &Limit, percent: u8) -> (Rate, u64) {
    let (amount, period) =
        (u128::from(rate.amount) * u128::from(percent), u128::from(rate.period_ns) * 100);
    // Only a rate written with twenty digits loses anything here.
    let excess = (u128::BITS - amount.max(period).leading_zeros()).saturating_sub(64);
    let rate = Rate {
        amount: ((amount >> excess) as u64).max(1),
        period_ns: ((period >> excess) as u64).max(1),
        ..rate
    };
    let least = if rate.unit == Unit::Bytes { burst.min(1522) } else { 1 };
    (rate, (burst * u64::from(percent) / 100).max(least))
}
