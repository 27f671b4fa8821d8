//! `limiter status` and `limiter drops`

use std::time::{Duration, Instant};

use anyhow::Result;
use limiter_common::layout::Switches;

use super::{Home, Output};
use crate::{
    api::Client,
    kernel::require_privilege,
    policy::parse_duration,
    report::{self, Guarded, Status, Tally},
};

pub fn status(home: &Home) -> Result<Status> {
    require_privilege()?;
    let pins = home.pins();
    let (generation, state) = pins.live()?;
    let switches = generation.switches()?;
    let links = pins.links()?.into_iter();
    Ok(Status {
        tally: Tally::new(&generation.manifest, &switches, state.totals(), |slot| {
            state.counts(slot)
        }),
        interfaces: links
            .map(|link| Guarded {
                mode: link.mode.name().into(),
                attached: link.index.is_some(),
                name: link.interface,
            })
            .collect(),
        policy_version: generation.manifest.generation,
        shadow: switches.off & Switches::SHADOW != 0,
        daemon: Client::connect(&home.socket)?.is_some(),
    })
}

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
        let mut before = (status(home)?.tally, Instant::now());
        if !output.json {
            output.write(report::Drops::heading())?;
        }
        for _ in 0..self.count.unwrap_or(u64::MAX) {
            std::thread::sleep(self.interval.saturating_sub(before.1.elapsed()));
            let now = (status(home)?.tally, Instant::now());
            output.print(&report::Drops::new(
                jiff::Timestamp::now(),
                now.1 - before.1,
                now.0.since(&before.0),
            ))?;
            before = now;
        }
        Ok(())
    }
}
