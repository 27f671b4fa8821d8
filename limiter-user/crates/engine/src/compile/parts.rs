//! The limits that a rule brings with it. They are limits like any other, and share its counters.

use std::borrow::Cow;

use limiter_common::abi::RuleFlags;
use limiter_policy::{
    Action, Algorithm, Effect, Limit, Match, Mode, Only, Per, PrefixLengths, Rate, Rule,
};

use super::family;

/// The names of the limits on a rule's answers, from narrow to wide.
pub const ANSWERS: [&str; 2] = ["answers per prefix", "answers"];

/// A rule as the decision has it: one of the policy's, or a part of one.
pub struct Piece<'a> {
    pub rule: Cow<'a, Rule>,
    /// For a part, its rule's place in the policy.
    pub parent: Option<usize>,
    /// The flags that say what it is for.
    pub purpose: RuleFlags,
}

impl Piece<'_> {
    /// The unreserved part of a limit, which known clients are spared.
    pub fn is_for_strangers(&self) -> bool {
        self.parent.is_some() && self.purpose.contains(RuleFlags::RESERVES)
    }
}

/// The rules in their order, and then all their parts.
pub fn pieces(rules: &[Rule]) -> Vec<Piece<'_>> {
    let (mut whole, mut parts) = (Vec::new(), Vec::new());
    for (index, rule) in rules.iter().enumerate() {
        let (purpose, reserve) =
            (purpose(rules, rule), rule.limit().and_then(|limit| limit.reserve));
        let mut part = |name, matches: &Match, limit: Limit, purpose: RuleFlags| {
            let mode = rule.limit().map_or(Mode::Enforce, |limit| limit.mode);
            let rule = Rule {
                name: rule.name.part(name),
                line: rule.line,
                matches: matches.clone(),
                effect: Effect::Limit(Box::new(Limit { mode, ..limit })),
                action: Action::Drop,
            };
            let purpose = purpose | RuleFlags::PART;
            parts.push(Piece { rule: Cow::Owned(rule), parent: Some(index), purpose });
        };
        // Everybody pays the whole limit, and strangers pay this too.
        if let Some((limit, percent)) = rule.limit().zip(reserve) {
            part("unreserved", &rule.matches, share(limit, 100 - percent), purpose);
        }
        if let Action::Challenge(answers) | Action::Reject(answers) = rule.action {
            // A rejection finds these through its rule, so they take no place among a packet's limits.
            let nothing = Match { protocols: Some([].into()), ..Match::default() };
            let matches = if rule.action.challenges() { &rule.matches } else { &nothing };
            let per_prefix = Per { source: Some(PrefixLengths::PREFIX), ..Per::default() };
            let limits = [(per_prefix, answers.per_prefix), (Per::default(), answers.total)];
            for (name, (per, (rate, burst))) in ANSWERS.into_iter().zip(limits) {
                part(name, matches, Limit { per, ..Limit::new(rate, burst) }, RuleFlags::REPLIES);
            }
        }
        whole.push(Piece { rule: Cow::Borrowed(rule), parent: None, purpose });
    }
    whole.extend(parts);
    whole
}

fn purpose(rules: &[Rule], rule: &Rule) -> RuleFlags {
    let Some(limit) = rule.limit() else { return RuleFlags::empty() };
    let is_plain = limit.algorithm == Algorithm::TokenBucket
        && limit.cost == 1
        && limit.parent.is_none()
        && family::headroom(rules, rule).is_none();
    let flags = [
        (RuleFlags::PREPARED, !is_plain),
        (RuleFlags::CHALLENGES, rule.action.challenges()),
        (RuleFlags::MARKS, rule.action.marks()),
        (RuleFlags::RESERVES, limit.reserve.is_some()),
        (RuleFlags::SYNS, rule.matches.only == Some(Only::NewConnections)),
    ];
    flags.into_iter().filter(|&(_, set)| set).map(|(flag, _)| flag).collect()
}

fn share(limit: &Limit, percent: u8) -> Limit {
    let Limit { rate, burst, .. } = *limit;
    let least = burst.min(rate.unit.least_burst_at(limit.cost));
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
    Limit { rate, burst, reserve: None, known: None, ..limit.clone() }
}
