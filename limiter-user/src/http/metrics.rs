//! The metrics, in Prometheus's text format. Labels come from the policy, never from traffic.

use std::fmt::{Display, Write};

use anyhow::Result;
use bytes::Bytes;
use limiter_common::layout::{self, Table};
use limiter_engine::report::{RuleTally, Tally};
use limiter_host::{
    kernel::Pins,
    live,
    report::{AdaptiveRate, HostLease, LeaseState, RequestCounts, RequestTally, Status},
};
use limiter_policy::{Mode, RuleName, Unit};

/// What only a walk through the maps can tell.
#[derive(Clone, Default)]
pub struct Occupancy {
    /// By [`Table`].
    entries: [u64; 3],
    capacities: [u32; 3],
    manual_bans: usize,
    rule_bans: usize,
    /// The part of each that its heaviest key has used.
    quotas: Vec<(RuleName, f64)>,
}

impl Occupancy {
    /// Packets look entries up without the locks that this takes, and it refreshes no entry's age.
    pub fn scan(pins: &Pins) -> Result<Self> {
        let ((generation, state), bans) = (pins.live()?, live::bans(pins)?.bans);
        let quotas = live::quotas(&generation, &state)?;
        let quotas = quotas.iter().map(|quota| (quota.rule.name.clone(), quota.ratio())).collect();
        let mut entries = [0; 3];
        for table in Table::ALL {
            state.entries(table, |_, _| entries[table as usize] += 1)?;
        }
        let manual_bans = bans.iter().filter(|ban| ban.rule.is_none()).count();
        let capacities = Table::ALL.map(|table| state.capacity(table));
        Ok(Self { entries, capacities, manual_bans, rule_bans: bans.len() - manual_bans, quotas })
    }
}

#[derive(Default)]
pub struct Page {
    text: String,
    family: String,
}

impl Page {
    pub fn new(status: &Status, occupancy: &Occupancy, reload_failures: u64) -> Self {
        let mut page = Self::default();
        page.traffic(&status.tally);
        page.rules(&status.tally.rules);
        page.leases(&status.leases);
        page.requests(&status.requests.clone().unwrap_or_default());
        page.outcomes(&status.tally);
        page.adaptive(&status.adaptive);
        page.tables(occupancy);
        page.state(status, reload_failures);
        page
    }

    fn traffic(&mut self, tally: &Tally) {
        self.counter("challenged_packets", "Dropped, and answered with a SYN cookie.")
            .only(tally.challenged);
        for (unit, [passed, dropped, would_drop, malformed, banned]) in [
            (
                "packets",
                [tally.passed, tally.dropped, tally.would_drop, tally.malformed, tally.banned],
            ),
            (
                "bytes",
                [
                    tally.passed_bytes,
                    tally.dropped_bytes,
                    tally.would_drop_bytes,
                    tally.malformed_bytes,
                    tally.banned_bytes,
                ],
            ),
        ] {
            self.counter(unit, "All traffic, by outcome.")
                .sample(&[("outcome", "passed")], passed)
                .sample(&[("outcome", "dropped")], dropped);
            self.counter(&format!("would_drop_{unit}"), "Passed, though refused.").only(would_drop);
            self.counter(&format!("malformed_{unit}"), "Dropped as malformed.").only(malformed);
            self.counter(&format!("banned_{unit}"), "Dropped under any ban.").only(banned);
        }
        self.counter("raced_packets", "Refused by one limit after paying another.")
            .only(tally.raced);
    }

    fn rules(&mut self, rules: &[RuleTally]) {
        self.rule_counters("packets", rules, |rule| {
            [rule.matched, rule.dropped, rule.banned, rule.would_drop]
        });
        self.rule_counters("bytes", rules, |rule| {
            [rule.matched_bytes, rule.dropped_bytes, rule.banned_bytes, rule.would_drop_bytes]
        });
        self.gauge("rule_info", "Each rule's kind and mode.");
        for rule in rules {
            let mode = if rule.mode == Mode::Shadow { "shadow" } else { "enforce" };
            self.sample(
                &[("rule", rule.name.as_str()), ("kind", rule.kind.name()), ("mode", mode)],
                1,
            );
        }
        self.gauge("rule_disabled", "Whether the rule is disabled.");
        for rule in rules {
            self.sample(&[("rule", rule.name.as_str())], u8::from(rule.disabled));
        }
    }

    fn rule_counters(
        &mut self,
        unit: &str,
        rules: &[RuleTally],
        counts: fn(&RuleTally) -> [u64; 4],
    ) {
        self.counter(&format!("rule_matched_{unit}"), "Traffic that the rule matched.");
        for rule in rules {
            self.sample(&[("rule", rule.name.as_str())], counts(rule)[0]);
        }
        self.counter(&format!("rule_{unit}"), "Traffic that the rule refused, by outcome.");
        for rule in rules {
            for (outcome, count) in
                ["dropped", "banned", "would_drop"].iter().zip(&counts(rule)[1..])
            {
                self.sample(&[("rule", rule.name.as_str()), ("outcome", outcome)], count);
            }
        }
    }

    fn leases(&mut self, leases: &[HostLease]) {
        self.gauge("lease_share", "What a fleet limit admits here, each second.");
        for HostLease { limit, unit, share, .. } in leases {
            let unit = if *unit == Unit::Bytes { "bytes" } else { "packets" };
            let share = share.map_or("+Inf".into(), |share| share.to_string());
            self.sample(&[("rule", limit.as_str()), ("unit", unit)], share);
        }
        self.gauge("lease_age_seconds", "Time since the last lease was asked for.");
        for (limit, age) in leases.iter().filter_map(|it| Some((&it.limit, it.lease_age?))) {
            self.sample(&[("rule", limit.as_str())], age);
        }
        self.gauge("lease_on_fallback", "Whether a fleet limit is on its fallback.");
        for HostLease { limit, state, .. } in leases {
            self.sample(&[("rule", limit.as_str())], u8::from(*state == LeaseState::Fallback));
        }
    }

    fn requests(&mut self, tally: &RequestTally) {
        self.counter("requests", "All requests that a proxy asked about, by outcome.")
            .sample(&[("outcome", "passed")], tally.passed)
            .sample(&[("outcome", "dropped")], tally.counts.dropped);
        self.counter(
            "rule_requests",
            "Requests that the rule had no room for at once, by outcome.",
        );
        for rule in &tally.rules {
            let RequestCounts { dropped, would_drop, delayed, .. } = rule.counts;
            for (outcome, count) in
                [("dropped", dropped), ("would_drop", would_drop), ("delayed", delayed)]
            {
                self.sample(&[("rule", rule.name.as_str()), ("outcome", outcome)], count);
            }
        }
        let mut by_rule = |name, help, count: fn(&RequestCounts) -> u64| {
            self.counter(name, help);
            for rule in &tally.rules {
                self.sample(&[("rule", rule.name.as_str())], count(&rule.counts));
            }
        };
        by_rule("rule_matched_requests", "Requests that the rule matched.", |it| it.matched);
        by_rule("rule_fallback_requests", "Requests judged without Redis.", |it| it.fell_back);
        by_rule("rule_quota_warnings", "Keys that passed 80% of a quota.", |it| it.quota_warnings);
        self.gauge("request_rule_disabled", "Whether the request rule is disabled.");
        for rule in &tally.rules {
            self.sample(&[("rule", rule.name.as_str())], u8::from(rule.disabled));
        }
        self.gauge("redis_up", "Whether Redis answers.");
        tally.redis_up.into_iter().for_each(|up| self.only(u8::from(up)));
    }

    fn outcomes(&mut self, tally: &Tally) {
        self.counter("action_packets", "Packets that were rejected, redirected or marked.");
        for (action, count) in tally.outcomes.named() {
            self.sample(&[("action", action)], count);
        }
        self.counter(
            "rule_action_packets",
            "Packets that the rule rejected, redirected or marked.",
        );
        for rule in &tally.rules {
            // A rule has one action at a time, so most of these series would stay at zero.
            for (action, count) in rule.outcomes.named().into_iter().filter(|it| it.1 > 0) {
                self.sample(&[("rule", rule.name.as_str()), ("action", action)], count);
            }
        }
    }

    fn adaptive(&mut self, rates: &[AdaptiveRate]) {
        self.gauge("adaptive_rate", "An adaptive limit's rate a second, and its two bounds.");
        for AdaptiveRate { limit, rate, floor, ceiling, .. } in rates {
            for (level, value) in [("current", rate), ("floor", floor), ("ceiling", ceiling)] {
                self.sample(&[("rule", limit.as_str()), ("level", level)], value);
            }
        }
    }

    fn tables(&mut self, occupancy: &Occupancy) {
        let labels = ["sources", "services", "offenders"].map(|table| [("table", table)]);
        self.gauge("table_entries", "Entries in the table, idle ones included.");
        for (labels, entries) in labels.iter().zip(occupancy.entries) {
            self.sample(labels, entries);
        }
        self.gauge("table_capacity", "Entries that the table has room for.");
        for (labels, capacity) in labels.iter().zip(occupancy.capacities) {
            self.sample(labels, capacity);
        }
        self.gauge("bans", "Running bans, by what made them.")
            .sample(&[("origin", "manual")], occupancy.manual_bans)
            .sample(&[("origin", "rule")], occupancy.rule_bans);
        self.gauge("quota_used_ratio", "The part of the quota that its heaviest key has used.");
        for (rule, ratio) in &occupancy.quotas {
            self.sample(&[("rule", rule.as_str())], ratio);
        }
    }

    fn state(&mut self, status: &Status, reload_failures: u64) {
        self.gauge("interface_attached", "Whether the interface is guarded.");
        for interface in &status.interfaces {
            let labels = [("interface", &*interface.name), ("mode", &*interface.mode)];
            self.sample(&labels, u8::from(interface.attached));
        }
        self.gauge("policy_version", "Rises with every policy loaded.").only(status.policy_version);
        self.counter("reload_failures", "Reloads that failed.").only(reload_failures);
        self.gauge("disabled", "Whether all dropping is disabled.").only(u8::from(status.disabled));
        self.gauge("shadow", "Whether the daemon runs in shadow.").only(u8::from(status.shadow));
        self.gauge("unconfirmed", "Whether the policy awaits confirmation.")
            .only(u8::from(status.confirm_within.is_some()));
        let layout = layout::VERSION.to_string();
        self.gauge("build_info", "The version of the daemon and of its maps.")
            .sample(&[("version", env!("CARGO_PKG_VERSION")), ("layout", &layout)], 1);
    }

    fn counter(&mut self, name: &str, help: &str) -> &mut Self {
        self.open(format!("limiter_{name}_total"), "counter", help)
    }

    fn gauge(&mut self, name: &str, help: &str) -> &mut Self {
        self.open(format!("limiter_{name}"), "gauge", help)
    }

    fn open(&mut self, family: String, kind: &str, help: &str) -> &mut Self {
        let _ = writeln!(self.text, "# HELP {family} {help}\n# TYPE {family} {kind}");
        self.family = family;
        self
    }

    fn only(&mut self, value: impl Display) {
        let _ = writeln!(self.text, "{} {value}", self.family);
    }

    fn sample(&mut self, labels: &[(&str, &str)], value: impl Display) -> &mut Self {
        let labels = labels.iter().map(|(name, text)| {
            let text = text.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
            format!("{name}=\"{text}\"")
        });
        let _ =
            writeln!(self.text, "{}{{{}}} {value}", self.family, Vec::from_iter(labels).join(","));
        self
    }
}

impl From<Page> for Bytes {
    fn from(page: Page) -> Self {
        page.text.into()
    }
}
