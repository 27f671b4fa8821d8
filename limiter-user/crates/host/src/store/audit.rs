//! `audit.jsonl`: who changed what, and when. The file is reopened for each line, so it can be rotated.

use std::{fs::OpenOptions, io::Write, os::unix::fs::OpenOptionsExt};

use anyhow::{Context, Result};
use jiff::Timestamp;
use limiter_engine::report::{Changed, Outcome};
use serde::Serialize;

use super::{Store, VERSION};

#[derive(Serialize)]
struct Line<'a> {
    version: u32,
    time: Timestamp,
    who: &'a str,
    what: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    #[serde(flatten)]
    changed: &'a Changed,
}

impl Store {
    /// Appends a change to the audit log. The change is already made, so a failure only adds a warning.
    pub fn audited(&self, mut outcome: Outcome, who: &str, reason: Option<&str>) -> Outcome {
        let failure = self.audit(who, &outcome.changed, reason).err();
        outcome.warnings.extend(failure.map(|error| format!("{error:#}")));
        outcome
    }

    fn audit(&self, who: &str, changed: &Changed, reason: Option<&str>) -> Result<()> {
        let path = self.directory.join("audit.jsonl");
        let mut line = serde_json::to_vec(&Line {
            version: VERSION,
            time: Timestamp::now(),
            who,
            what: changed.summary(),
            reason,
            changed,
        })?;
        line.push(b'\n');
        let append = || {
            self.create()?;
            // `O_NONBLOCK` keeps a FIFO with a stalled reader from blocking the daemon.
            let mut file = (OpenOptions::new().append(true).create(true).mode(0o640))
                .custom_flags(libc::O_NONBLOCK)
                .open(&path)?;
            let before = file.metadata()?.len();
            // A partial line would corrupt the next one too, so it is cut off.
            file.write_all(&line).inspect_err(|_| drop(file.set_len(before)))?;
            file.sync_data()
        };
        append().with_context(|| format!("cannot write to the audit log {}", path.display()))
    }
}
