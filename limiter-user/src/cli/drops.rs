//! `limiter drops`. Each reader polls for itself, so a slow one stalls nobody.

use std::time::{Duration, Instant};

use anyhow::Result;
use limiter_host::{api::Query, report::Status};
use limiter_policy::parse_duration;

use super::{Home, Output};
use crate::report;

#[derive(clap::Args)]
pub struct Drops {
    /// The time between reports
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = parse_duration)]
    interval: Duration,
    /// Stop after this many reports
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

impl Drops {
    pub fn run(self, home: &Home, output: Output) -> Result<()> {
        let mut before = (home.query::<Status>(Query::Status)?, Instant::now());
        if !output.json {
            output.write(report::Drops::heading())?;
        }
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            std::thread::sleep(self.interval.saturating_sub(before.1.elapsed()));
            let now = (home.query::<Status>(Query::Status)?, Instant::now());
            output.print(&report::Drops::new(
                jiff::Timestamp::now(),
                now.1 - before.1,
                now.0.tally.since(&before.0.tally),
                (now.0.requests.as_ref())
                    .map(|it| it.since(&before.0.requests.unwrap_or_default())),
            ))?;
            before = now;
        }
        Ok(())
    }
}
