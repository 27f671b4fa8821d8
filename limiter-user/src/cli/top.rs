//! `limiter top`, as a live screen or as a series of reports.

use std::{
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::Result;
use limiter_host::{
    api::Query,
    live::LONGEST_WATCH,
    report::{Status, Traffic, View},
};
use limiter_policy::parse_duration;

use super::{Instance, Output};
use crate::top;

#[derive(clap::Args)]
pub(super) struct Top {
    /// The time that each report covers
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = parse_duration)]
    interval: Duration,
    /// Print this many reports, in place of the live screen
    #[arg(long, value_name = "N")]
    count: Option<u64>,
    /// The traffic to rank; JSON has all three
    #[arg(long, value_enum, default_value_t, value_name = "WHICH")]
    show: View,
}

impl Top {
    pub fn run(self, instance: Instance, output: Output) -> Result<()> {
        // If limiter is not running, fail before taking over the terminal.
        instance.query::<Status>(Query::Status)?;
        let next = move || watch(&instance, self.interval);
        if !output.json && self.count.is_none() && io::stdout().is_terminal() {
            return top::run(self.show, next);
        }
        (0..self.count.unwrap_or(u64::MAX)).try_for_each(|_| {
            let traffic = next()?;
            output.write(match output.json {
                true => serde_json::to_string(&traffic)? + "\n",
                false => traffic.text(self.show).to_string(),
            })
        })
    }
}

/// Samples traffic for `interval`, in parts no longer than one query may last.
fn watch(instance: &Instance, interval: Duration) -> Result<Traffic> {
    let parts = (interval.div_duration_f64(LONGEST_WATCH).ceil() as u32).max(1);
    let part = || instance.query::<Traffic>(Query::Traffic { span: interval / parts });
    let mut traffic = part()?;
    for _ in 1..parts {
        traffic.absorb(part()?);
    }
    Ok(traffic)
}
