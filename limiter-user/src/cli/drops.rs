//! `limiter drops`. It polls the counters, so a slow reader of its output delays nothing else.

use std::{
    fmt,
    time::{Duration, Instant},
};

use anyhow::Result;
use jiff::Timestamp;
use limiter_engine::report::{Tally, figures::scaled};
use limiter_host::{
    api::Query,
    report::{RequestCounts, RequestTally, Status},
};
use limiter_policy::parse_duration;
use serde::Serialize;

use super::{Instance, Output};

#[derive(clap::Args)]
pub(super) struct Drops {
    /// The time between reports
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = parse_duration)]
    interval: Duration,
    /// Stop after this many reports
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

impl Drops {
    pub fn run(self, instance: &Instance, output: Output) -> Result<()> {
        let mut before = (instance.query::<Status>(Query::Status)?, Instant::now());
        if !output.json {
            let headings = ["MATCHED/S", "DROPPED/S", "WOULD DROP/S"].map(String::from);
            output.write(row("TIME (UTC)", headings, "RULE"))?;
        }
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            std::thread::sleep(self.interval.saturating_sub(before.1.elapsed()));
            let now = (instance.query::<Status>(Query::Status)?, Instant::now());
            let requests_before = before.0.requests.unwrap_or_default();
            output.print(&Interval {
                time: Timestamp::now(),
                seconds: (now.1 - before.1).as_secs_f64(),
                tally: now.0.tally.since(&before.0.tally),
                requests: now.0.requests.as_ref().map(|it| it.since(&requests_before)),
            })?;
            before = now;
        }
        Ok(())
    }
}

/// The counts of one interval.
#[derive(Serialize)]
struct Interval {
    /// When the interval ended.
    time: Timestamp,
    seconds: f64,
    #[serde(flatten)]
    tally: Tally,
    requests: Option<RequestTally>,
}

/// Rows are printed one at a time, so the columns have fixed widths and the name comes last.
fn row(time: &str, [matched, dropped, would_drop]: [String; 3], name: &str) -> String {
    format!("{time:<10}  {matched:>9}  {dropped:>9}  {would_drop:>12}  {name}\n")
}

impl fmt::Display for Interval {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = self.time.strftime("%H:%M:%S").to_string();
        let mut line = |counts: [u64; 3], name: &str| {
            f.write_str(&row(&time, counts.map(|count| scaled(count as f64 / self.seconds)), name))
        };
        let tally = &self.tally;
        line([tally.packets, tally.dropped, tally.would_drop], "(all packets)")?;
        let [by_hand, _] = tally.banned_by_hand();
        for (count, name) in [(tally.malformed, "(malformed)"), (by_hand, "(banned by hand)")] {
            if count > 0 {
                line([count, count, 0], name)?;
            }
        }
        for rule in &tally.rules {
            let outcomes = rule.outcomes.named().into_iter().filter(|&(_, count)| count > 0);
            let outcomes: String = outcomes
                .map(|(name, count)| format!(" ({name} {}/s)", scaled(count as f64 / self.seconds)))
                .collect();
            if rule.refused() > 0 || !outcomes.is_empty() {
                let counts = [rule.matched, rule.dropped + rule.banned, rule.would_drop];
                line(counts, &format!("{}{outcomes}", rule.name))?;
            }
        }
        let Some(requests) = &self.requests else { return Ok(()) };
        let columns = |it: RequestCounts| [it.matched, it.dropped, it.would_drop];
        line(columns(requests.counts), "(all requests)")?;
        let mut dropping =
            requests.rules.iter().filter(|it| it.counts.dropped + it.counts.would_drop > 0);
        dropping
            .try_for_each(|rule| line(columns(rule.counts), &format!("{} (requests)", rule.name)))
    }
}
