//! What the `fleet` commands report.

use std::{fmt, path::PathBuf};

use jiff::Timestamp;
use limiter_engine::report::{figures::counted, table::Table};
use limiter_policy::{RuleName, printable, text::shortened};
use serde::{Deserialize, Serialize};

use super::budgets::Holdings;

/// A change to the fleet, as its command reports it and as the history keeps it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    /// By the operator's clock.
    pub time: Timestamp,
    pub who: String,
    /// The command.
    pub action: String,
    pub what: String,
    pub policy_version: Option<u64>,
    pub reason: Option<String>,
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}", printable(&self.what))
    }
}

#[derive(Serialize)]
pub struct History {
    pub events: Vec<Event>,
}

impl fmt::Display for History {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.events.is_empty() {
            return writeln!(f, "Nothing has been changed yet");
        }
        let mut table = Table::new(&["TIME", "WHO", "WHAT", "REASON"]);
        for Event { time, who, what, reason, .. } in &self.events {
            table.row([&format!("{time:.0}"), who, what, reason.as_deref().unwrap_or_default()]);
        }
        table.fmt(f)
    }
}

#[derive(Serialize)]
pub struct Status {
    /// The version for every host that is not in the trial.
    pub stable: Option<Release>,
    pub trial: Option<Release>,
    pub scheduled: Option<Release>,
    /// Whether `disable --fleet` has turned all dropping off.
    pub disabled: bool,
    pub disabled_rules: Vec<RuleName>,
    pub bans: usize,
    pub hosts: Vec<Host>,
}

#[derive(Serialize)]
pub struct Release {
    pub version: u64,
    pub file: String,
    pub shadow: bool,
    /// In words.
    pub to: String,
    pub due: Option<Timestamp>,
}

#[derive(Serialize)]
pub struct Host {
    pub name: String,
    pub cohorts: Vec<String>,
    /// `None` under a policy of the host's own.
    pub version: Option<u64>,
    /// The version that it should run.
    pub wanted: Option<u64>,
    pub state: State,
    pub disabled: bool,
    pub shadow: bool,
    pub problems: Vec<String>,
    #[serde(flatten)]
    pub holdings: Holdings,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Current,
    Behind,
    /// It cannot load the version that it should run.
    Failed,
    /// By a local `reload`.
    Overridden,
    /// It keeps a version that the store has lost, for want of a new one.
    Stranded,
    /// Its daemon is not in touch, so the rest is what it last said.
    Absent,
}

impl Host {
    fn state(&self) -> String {
        let wanted = self.wanted.map_or("its own".into(), |number| format!("version {number}"));
        let state = match self.state {
            State::Current => "current".into(),
            State::Behind => format!("awaits {wanted}"),
            State::Failed => format!("CANNOT LOAD {wanted}"),
            State::Overridden => "reloaded locally".into(),
            State::Stranded => "keeps a lost version".into(),
            State::Absent => "ABSENT".into(),
        };
        let manner = [(self.disabled, ", disabled"), (self.shadow, ", in shadow")];
        manner.into_iter().filter(|(holds, _)| *holds).fold(state, |state, (_, word)| state + word)
    }
}

impl fmt::Display for Release {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { version, file, shadow, to, due } = self;
        let (file, shadow) = (printable(file), if *shadow { " in shadow" } else { "" });
        match due {
            Some(due) => writeln!(f, "Version {version} ({file}) goes{shadow} to {to} at {due:.0}"),
            None => writeln!(f, "Version {version} ({file}) is out{shadow} to {to}"),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.stable.is_none() {
            writeln!(f, "No version is out to all hosts")?;
        }
        let releases = [&self.stable, &self.trial, &self.scheduled];
        releases.into_iter().flatten().try_for_each(|release| release.fmt(f))?;
        if self.disabled {
            writeln!(f, "All dropping is DISABLED until `limiter enable --fleet URL`")?;
        }
        for rule in &self.disabled_rules {
            writeln!(f, "The rule \"{rule}\" is disabled")?;
        }
        if self.bans > 0 {
            writeln!(f, "The fleet has {}", counted(self.bans as u64, "ban"))?;
        }
        if self.hosts.is_empty() {
            return writeln!(f, "No host has joined");
        }
        let leased = self.hosts.iter().any(|host| !host.holdings.shares.is_empty());
        let more: &[_] = if leased { &Holdings::HEADINGS } else { &[] };
        let mut table = Table::new(&[&["HOST", "COHORTS", ">VERSION", "STATE"], more].concat());
        for host in &self.hosts {
            let version = host.version.map_or("own".into(), |number| number.to_string());
            // One host must not widen every row.
            let cohorts = shortened(&host.cohorts.join(","), 64).into_owned();
            let cells = [host.name.clone(), cohorts, version, host.state()];
            for share in host.holdings.rows() {
                table.row(cells.iter().chain(&share[..more.len()]));
            }
        }
        write!(f, "\n{table}")?;
        for host in &self.hosts {
            for problem in &host.problems {
                // Every line bears the host's name, so none can pass for one of ours.
                writeln!(f)?;
                for line in problem.lines() {
                    writeln!(f, "{}", format!("{}: {}", host.name, printable(line)).trim_end())?;
                }
            }
        }
        Ok(())
    }
}

/// What `setup` and `issue` have made, or found made.
#[derive(Serialize)]
pub struct Issued {
    pub credentials: Vec<Credential>,
}

#[derive(Serialize)]
pub struct Credential {
    pub role: String,
    pub name: String,
    pub directory: PathBuf,
    pub new: bool,
}

impl fmt::Display for Issued {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut table = Table::new(&["ROLE", "NAME", "CREDENTIALS", ""]);
        for Credential { role, name, directory, new } in &self.credentials {
            let age = if *new { "new" } else { "as before" };
            table.row([role, name, &directory.display().to_string(), age]);
        }
        table.fmt(f)
    }
}
