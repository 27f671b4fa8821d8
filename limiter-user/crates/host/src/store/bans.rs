//! `bans.json`: the manual bans, by the calendar, since a reboot restarts the monotonic clock.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use limiter_engine::compile::{Ban, Bans};
use limiter_policy::Prefix;
use serde::{Deserialize, Serialize};

use super::{Store, VERSION, versioned};
use crate::kernel;

const FILE: &str = "bans.json";

#[derive(Serialize, Deserialize)]
struct File {
    version: u32,
    bans: Vec<Stored>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    prefix: Prefix,
    since: Timestamp,
    until: Option<Timestamp>,
    by: String,
    reason: Option<String>,
    #[serde(default)]
    fleet: bool,
}

impl Store {
    pub fn bans(&self) -> Result<Bans> {
        let stored = self.read(FILE, versioned::<File>)?.map_or(Vec::new(), |file| file.bans);
        let (date, now) = (Timestamp::now(), kernel::now());
        let running =
            stored.into_iter().filter_map(|Stored { prefix, since, until, by, reason, fleet }| {
                let deadline = match until {
                    // A clock that has yet to be set must not make a ban longer than it was.
                    Some(until) => now.saturating_add(
                        u64::try_from(until.duration_since(date.max(since)).as_nanos()).ok()?,
                    ),
                    None => Ban::FOREVER,
                };
                Some((prefix, Ban { deadline, since, by, reason, fleet }))
            });
        Ok(Bans(running.collect()))
    }

    pub fn save_bans(&self, bans: &Bans) -> Result<()> {
        let (date, now) = (Timestamp::now(), kernel::now());
        let stored = bans.0.iter().map(|(&prefix, ban)| {
            let Ban { deadline, since, by, reason, fleet } = ban.clone();
            let until = (deadline != Ban::FOREVER)
                .then(|| date + Duration::from_nanos(deadline.saturating_sub(now)));
            Stored { prefix, since, until, by, reason, fleet }
        });
        let file = File { version: VERSION, bans: stored.collect() };
        self.replace(FILE, |out| Ok(serde_json::to_writer_pretty(out, &file)?))
    }
}
