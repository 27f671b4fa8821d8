//! One interval of the stream that `drops` prints.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use limiter_engine::report::{Tally, figures::scaled};
use limiter_host::report::{RequestCounts, RequestTally};
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Drops {
    /// When the interval ended.
    pub time: Timestamp,
    pub seconds: f64,
    /// What happened during it.
    #[serde(flatten)]
    pub tally: Tally,
    pub requests: Option<RequestTally>,
}

impl Drops {
    pub fn new(
        time: Timestamp,
        length: Duration,
        tally: Tally,
        requests: Option<RequestTally>,
    ) -> Self {
        Self { time, seconds: length.as_secs_f64(), tally, requests }
    }

    /// Rows come one by one, so the columns have fixed widths and the names go last.
    pub fn heading() -> String {
        row("TIME (UTC)", ["MATCHED/S", "DROPPED/S", "WOULD DROP/S"].map(String::from), "RULE")
    }
}

fn row(time: &str, [matched, dropped, would_drop]: [String; 3], name: &str) -> String {
    format!("{time:<10}  {matched:>9}  {dropped:>9}  {would_drop:>12}  {name}\n")
}

impl fmt::Display for Drops {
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
            let asides: String = outcomes
                .map(|(name, count)| format!(" ({name} {}/s)", scaled(count as f64 / self.seconds)))
                .collect();
            if rule.refused() > 0 || !asides.is_empty() {
                let counts = [rule.matched, rule.dropped + rule.banned, rule.would_drop];
                line(counts, &format!("{}{asides}", rule.name))?;
            }
        }
        let Some(requests) = &self.requests else { return Ok(()) };
        let columns = |it: RequestCounts| [it.matched, it.dropped, it.would_drop];
        line(columns(requests.counts), "(all requests)")?;
        let mut refusing =
            requests.rules.iter().filter(|it| it.counts.dropped + it.counts.would_drop > 0);
        refusing
            .try_for_each(|rule| line(columns(rule.counts), &format!("{} (requests)", rule.name)))
    }
}
