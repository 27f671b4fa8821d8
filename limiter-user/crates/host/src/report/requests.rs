//! What the request rules have done, in all and rule by rule.

use std::fmt;

use limiter_engine::report::{
    figures::{counted, grouped},
    growth, standing,
    table::Table,
};
use limiter_policy::{Mode, RuleName};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestCounts {
    pub matched: u64,
    /// Refused. A request that several rules refuse counts under the one with the longest wait.
    pub dropped: u64,
    /// Passed, though a rule that only counts had no room.
    pub would_drop: u64,
    /// Passed after a wait.
    pub delayed: u64,
    /// Judged by a `fallback`, for want of Redis.
    pub fell_back: u64,
    /// Took a key past 80% of a quota.
    pub quota_warnings: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestTally {
    /// Here `matched` is every request that was asked about.
    #[serde(flatten)]
    pub counts: RequestCounts,
    pub passed: u64,
    pub rules: Vec<RequestRuleTally>,
    /// Whether Redis answers, if the daemon has one.
    pub redis_up: Option<bool>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RequestRuleTally {
    pub name: RuleName,
    pub mode: Mode,
    pub disabled: bool,
    #[serde(flatten)]
    pub counts: RequestCounts,
}

impl RequestCounts {
    pub fn zip(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            matched: join(self.matched, other.matched),
            dropped: join(self.dropped, other.dropped),
            would_drop: join(self.would_drop, other.would_drop),
            delayed: join(self.delayed, other.delayed),
            fell_back: join(self.fell_back, other.fell_back),
            quota_warnings: join(self.quota_warnings, other.quota_warnings),
        }
    }
}

impl RequestTally {
    pub fn new(counts: RequestCounts, rules: Vec<RequestRuleTally>) -> Self {
        Self {
            counts,
            passed: counts.matched.saturating_sub(counts.dropped),
            rules,
            redis_up: None,
        }
    }

    pub fn rule(&self, name: &str) -> Option<&RequestRuleTally> {
        self.rules.iter().find(|rule| rule.name.as_str() == name)
    }

    /// What has been added since `earlier`.
    pub fn since(&self, earlier: &Self) -> Self {
        let rules = self.rules.iter().map(|now| {
            let then = earlier.rule(now.name.as_str()).map(|then| then.counts).unwrap_or_default();
            RequestRuleTally { counts: now.counts.zip(then, growth), ..now.clone() }
        });
        let counts = self.counts.zip(earlier.counts, growth);
        Self { redis_up: self.redis_up, ..Self::new(counts, rules.collect()) }
    }
}

impl fmt::Display for RequestTally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (all, dropped) =
            (counted(self.counts.matched, "request"), grouped(self.counts.dropped));
        writeln!(f, "{all}: {} passed, {dropped} refused", grouped(self.passed))?;
        if self.redis_up == Some(false) {
            writeln!(f, "Redis is DOWN, so the fleet's rules are on their fallbacks")?;
        }
        if self.rules.is_empty() {
            return Ok(());
        }
        let mut table = Table::new(&[
            "RULE",
            "KIND",
            ">MATCHED",
            ">REFUSED",
            ">WOULD REFUSE",
            ">DELAYED",
            ">FELL BACK",
        ]);
        for RequestRuleTally { name, mode, disabled, counts } in &self.rules {
            let kind = standing("request", *disabled, *mode);
            let RequestCounts { matched, dropped, would_drop, delayed, fell_back, .. } = *counts;
            let figures = [matched, dropped, would_drop, delayed, fell_back].map(grouped);
            table.row([name.to_string(), kind].into_iter().chain(figures));
        }
        write!(f, "\n{table}")
    }
}
