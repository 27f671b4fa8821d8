//! `audit.jsonl`: who changed what, and when. It is opened anew for each line, so it can be rotated.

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
    /// A change stands even if it cannot be written down, so that is only a warning.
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
            let mut file = OpenOptions::new().append(true).create(true).mode(0o640).open(&path)?;
            let before = file.metadata()?.len();
            // Half a line would spoil the next one too.
            file.write_all(&line).inspect_err(|_| drop(file.set_len(before)))?;
            file.sync_data()
        };
        append().with_context(|| format!("cannot write to the audit log {}", path.display()))
    }
}
