//! What a policy has done to packets, in all and rule by rule.

use std::fmt;

use limiter_common::layout::{Counters, RuleCounts, Switches, Totals};
use serde::{Deserialize, Serialize};

use super::{
    OutcomeTally,
    figures::{counted, grouped},
    table::Table,
};
use crate::{
    compile::{Manifest, Role},
    policy::{Mode, RuleName},
};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tally {
    pub packets: u64,
    pub passed: u64,
    pub dropped: u64,
    /// Of the dropped.
    pub malformed: u64,
    /// Of the dropped: under a ban, manual or a rule's.
    pub banned: u64,
    /// Of the dropped: answered with a SYN cookie.
    pub challenged: u64,
    /// Of the passed.
    pub would_drop: u64,
    /// Refused by one limit after paying another, through a race between CPUs.
    pub raced: u64,
    pub passed_bytes: u64,
    pub dropped_bytes: u64,
    pub malformed_bytes: u64,
    pub banned_bytes: u64,
    pub would_drop_bytes: u64,
    #[serde(flatten)]
    pub outcomes: OutcomeTally,
    pub rules: Vec<RuleTally>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleTally {
    pub name: RuleName,
    pub kind: Role,
    pub mode: Mode,
    pub disabled: bool,
    pub matched: u64,
    pub dropped: u64,
    pub would_drop: u64,
    /// Of `dropped`.
    pub challenged: u64,
    /// Dropped under its bans, and not counted in `dropped`.
    pub banned: u64,
    pub banned_bytes: u64,
    pub matched_bytes: u64,
    pub dropped_bytes: u64,
    pub would_drop_bytes: u64,
    #[serde(flatten)]
    pub outcomes: OutcomeTally,
}

impl Tally {
    pub fn new(
        manifest: &Manifest,
        switches: &Switches,
        totals: Totals,
        counts: impl Fn(u32) -> RuleCounts,
    ) -> Self {
        let rules = manifest.written().map(|rule| {
            let RuleCounts { matched, dropped, would_drop, banned, challenged, outcomes, .. } =
                counts(rule.slot);
            RuleTally {
                name: rule.name.clone(),
                kind: rule.role,
                mode: rule.mode,
                disabled: rule.is_disabled(switches),
                matched: matched.packets,
                dropped: dropped.packets,
                would_drop: would_drop.packets,
                banned: banned.packets,
                challenged: challenged.packets,
                outcomes: outcomes.into(),
                banned_bytes: banned.bytes,
                matched_bytes: matched.bytes,
                dropped_bytes: dropped.bytes,
                would_drop_bytes: would_drop.bytes,
            }
        });
        Self {
            packets: totals.passed.packets + totals.dropped.packets,
            passed: totals.passed.packets,
            dropped: totals.dropped.packets,
            malformed: totals.malformed.packets,
            would_drop: totals.would_drop.packets,
            banned: totals.banned.packets,
            challenged: totals.challenged.packets,
            outcomes: totals.outcomes.into(),
            malformed_bytes: totals.malformed.bytes,
            banned_bytes: totals.banned.bytes,
            would_drop_bytes: totals.would_drop.bytes,
            raced: totals.raced.packets,
            passed_bytes: totals.passed.bytes,
            dropped_bytes: totals.dropped.bytes,
            rules: rules.collect(),
        }
    }

    /// From the counters of a single CPU.
    pub fn of(manifest: &Manifest, switches: &Switches, counters: &Counters) -> Self {
        Self::new(manifest, switches, counters.totals, |slot| counters.rules[slot as usize])
    }

    pub fn rule(&self, name: &str) -> Option<&RuleTally> {
        self.rules.iter().find(|rule| rule.name.as_str() == name)
    }

    /// Takes in the counts of an `earlier` interval, for the rules that are still there.
    pub fn add(&mut self, earlier: &Self) {
        self.packets += earlier.packets;
        self.passed += earlier.passed;
        self.dropped += earlier.dropped;
        self.malformed += earlier.malformed;
        self.banned += earlier.banned;
        self.would_drop += earlier.would_drop;
        self.challenged += earlier.challenged;
        self.outcomes = self.outcomes.with(earlier.outcomes, u64::wrapping_add);
        self.raced += earlier.raced;
        self.passed_bytes += earlier.passed_bytes;
        self.dropped_bytes += earlier.dropped_bytes;
        self.malformed_bytes += earlier.malformed_bytes;
        self.banned_bytes += earlier.banned_bytes;
        self.would_drop_bytes += earlier.would_drop_bytes;
        for rule in &mut self.rules {
            let Some(then) = earlier.rule(rule.name.as_str()) else { continue };
            rule.matched += then.matched;
            rule.dropped += then.dropped;
            rule.would_drop += then.would_drop;
            rule.challenged += then.challenged;
            rule.outcomes = rule.outcomes.with(then.outcomes, u64::wrapping_add);
            rule.banned += then.banned;
            rule.matched_bytes += then.matched_bytes;
            rule.dropped_bytes += then.dropped_bytes;
            rule.would_drop_bytes += then.would_drop_bytes;
            rule.banned_bytes += then.banned_bytes;
        }
    }

    /// What has been added since `earlier`. Counters that have started again count from zero.
    pub fn since(&self, earlier: &Self) -> Self {
        let grown = |now: u64, then: u64| now.checked_sub(then).unwrap_or(now);
        let rules = self.rules.iter().map(|now| match earlier.rule(now.name.as_str()) {
            None => now.clone(),
            Some(then) => RuleTally {
                matched: grown(now.matched, then.matched),
                dropped: grown(now.dropped, then.dropped),
                would_drop: grown(now.would_drop, then.would_drop),
                banned: grown(now.banned, then.banned),
                challenged: grown(now.challenged, then.challenged),
                outcomes: now.outcomes.with(then.outcomes, grown),
                banned_bytes: grown(now.banned_bytes, then.banned_bytes),
                matched_bytes: grown(now.matched_bytes, then.matched_bytes),
                dropped_bytes: grown(now.dropped_bytes, then.dropped_bytes),
                would_drop_bytes: grown(now.would_drop_bytes, then.would_drop_bytes),
                ..now.clone()
            },
        });
        let (passed, dropped) =
            (grown(self.passed, earlier.passed), grown(self.dropped, earlier.dropped));
        Self {
            packets: passed + dropped,
            passed,
            dropped,
            malformed: grown(self.malformed, earlier.malformed),
            would_drop: grown(self.would_drop, earlier.would_drop),
            banned: grown(self.banned, earlier.banned),
            challenged: grown(self.challenged, earlier.challenged),
            outcomes: self.outcomes.with(earlier.outcomes, grown),
            malformed_bytes: grown(self.malformed_bytes, earlier.malformed_bytes),
            banned_bytes: grown(self.banned_bytes, earlier.banned_bytes),
            would_drop_bytes: grown(self.would_drop_bytes, earlier.would_drop_bytes),
            raced: grown(self.raced, earlier.raced),
            passed_bytes: grown(self.passed_bytes, earlier.passed_bytes),
            dropped_bytes: grown(self.dropped_bytes, earlier.dropped_bytes),
            rules: rules.collect(),
        }
    }
}

impl RuleTally {
    /// The packets that it dropped, or would have.
    pub fn refused(&self) -> u64 {
        self.dropped + self.banned + self.would_drop
    }

    /// `limit`, `deny (shadow)`
    pub fn standing(&self) -> String {
        let kind = self.kind.name();
        match (self.disabled, self.mode) {
            (true, _) => format!("{kind} (disabled)"),
            (false, Mode::Shadow) => format!("{kind} (shadow)"),
            (false, Mode::Enforce) => kind.into(),
        }
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let aside = |number, what| {
            if number > 0 { format!(" ({} {what})", grouped(number)) } else { String::new() }
        };
        writeln!(
            f,
            "{}: {} passed{}{}{}, {} dropped{}{}{}{}{}",
            counted(self.packets, "packet"),
            grouped(self.passed),
            aside(self.would_drop, "would be dropped"),
            aside(self.outcomes.marked, "marked"),
            aside(self.outcomes.would_mark, "would be marked"),
            grouped(self.dropped),
            aside(self.malformed, "malformed"),
            aside(self.banned, "banned"),
            aside(self.challenged, "challenged"),
            aside(self.outcomes.rejected, "rejected"),
            aside(self.outcomes.redirected, "redirected"),
        )?;
        if self.rules.is_empty() {
            return Ok(());
        }
        type Column = (&'static str, fn(&RuleTally) -> u64);
        let mut columns: Vec<Column> = vec![
            (">MATCHED", |rule| rule.matched),
            (">DROPPED", |rule| rule.dropped),
            (">WOULD DROP", |rule| rule.would_drop),
        ];
        let rare: [Column; 6] = [
            (">BANNED", |rule| rule.banned),
            (">CHALLENGED", |rule| rule.challenged),
            (">REJECTED", |rule| rule.outcomes.rejected),
            (">REDIRECTED", |rule| rule.outcomes.redirected),
            (">MARKED", |rule| rule.outcomes.marked),
            (">WOULD MARK", |rule| rule.outcomes.would_mark),
        ];
        columns.extend(
            rare.into_iter().filter(|(_, count)| self.rules.iter().any(|rule| count(rule) > 0)),
        );
        let mut table = Table::new(
            &["RULE", "KIND"]
                .into_iter()
                .chain(columns.iter().map(|column| column.0))
                .collect::<Vec<_>>(),
        );
        for rule in &self.rules {
            table.row(
                [rule.name.to_string(), rule.standing()]
                    .into_iter()
                    .chain(columns.iter().map(|(_, count)| grouped(count(rule)))),
            );
        }
        write!(f, "\n{table}")
    }
}
