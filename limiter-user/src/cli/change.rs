//! Parses the arguments of the commands that change a running limiter, and runs those commands.

use std::{
    io::{self, IsTerminal, Read},
    path::{self, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use limiter_engine::compile::{Bans, Owner};
use limiter_fleet::Access;
use limiter_host::api::{self, Change};
use limiter_policy::{Prefix, RuleName, parse_duration, text};

use super::{Instance, Output, output::warn};

const MAX_INPUT_BYTES: u64 = 16 << 20;
const MAX_REASON_CHARS: usize = 200;
const MAX_OWNER_CHARS: usize = 100;

/// Makes a change on every host of `fleet` if one is given, and otherwise on this host.
pub(super) fn make(
    change: Change,
    fleet: Option<Access>,
    instance: &Instance,
    output: Output,
) -> Result<()> {
    let outcome = match fleet {
        Some(access) => super::fleet::broadcast(change, &access)?,
        None => instance.change(change)?,
    };
    output.print(&outcome)?;
    outcome.warnings.iter().for_each(warn);
    Ok(())
}

/// A change that `--fleet` makes on every host.
#[derive(clap::Args)]
#[command(mut_arg("fleet", |fleet| {
    Access::optional(fleet).help("Do it on every host of the fleet whose etcd members these are")
}))]
pub(super) struct LocalOrFleet<T: clap::Args> {
    #[command(flatten)]
    pub(super) what: T,
    #[command(flatten)]
    pub(super) access: Option<Access>,
}

#[derive(clap::Args)]
pub(super) struct Switch {
    /// Only this rule
    pub(super) rule: Option<RuleName>,
}

/// The options that keep an operator from being locked out.
#[derive(clap::Args)]
pub(super) struct LockOutOptions {
    /// Go back unless `limiter confirm` follows within this time
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    pub(super) confirm_within: Option<Duration>,
    /// Load a policy that cuts off the gateway, the resolvers, DHCP or this SSH connection, or that
    /// was tried and never confirmed
    #[arg(long)]
    pub(super) force: bool,
}

#[derive(clap::Args)]
pub(super) struct Reload {
    /// Load this file, just this once, in place of the daemon's own
    #[arg(long, value_name = "FILE")]
    policy: Option<PathBuf>,
    /// Go back to the policy before this one, with its lists as they were
    #[arg(long, conflicts_with = "policy")]
    previous: bool,
    /// Show the difference, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    safety: LockOutOptions,
}

impl Reload {
    pub(super) fn change(self) -> Result<Change> {
        let Self { policy, previous, dry_run, safety: LockOutOptions { confirm_within, force } } =
            self;
        Ok(Change::Reload(api::Reload {
            policy: policy.map(path::absolute).transpose()?,
            previous,
            dry_run,
            force,
            confirm_within,
        }))
    }
}

#[derive(clap::Args)]
struct Targets {
    /// Addresses and prefixes; with none or with "-", one a line from standard input
    #[arg(value_name = "PREFIX")]
    arguments: Vec<String>,
}

impl Targets {
    /// Reads all prefixes before any is used, so that a mistake halfway changes nothing.
    fn read(self) -> Result<Vec<Prefix>> {
        let mut prefixes = Vec::new();
        for argument in self.arguments.iter().filter(|argument| *argument != "-") {
            let prefix: Prefix = argument.parse()?;
            let written = argument
                .split('/')
                .next()
                .and_then(|address| address.parse::<std::net::IpAddr>().ok());
            if written.is_some_and(|address| address.to_canonical() != prefix.network()) {
                warn(format_args!("{argument} stands for all of {prefix}"));
            }
            prefixes.push(prefix);
        }
        if self.arguments.is_empty() || self.arguments.iter().any(|argument| argument == "-") {
            ensure!(
                !self.arguments.is_empty() || !io::stdin().is_terminal(),
                "name an address or a prefix, or pipe in a list"
            );
            let mut bytes = Vec::new();
            io::stdin()
                .take(MAX_INPUT_BYTES + 1)
                .read_to_end(&mut bytes)
                .context("cannot read standard input")?;
            ensure!(
                bytes.len() as u64 <= MAX_INPUT_BYTES,
                "standard input is longer than {} MiB",
                MAX_INPUT_BYTES >> 20
            );
            for (line, number) in text::decode(&bytes).lines().zip(1..) {
                prefixes.extend(
                    first_column(line).with_context(|| format!("standard input, line {number}"))?,
                );
            }
        }
        prefixes.sort();
        prefixes.dedup();
        ensure!(!prefixes.is_empty(), "standard input holds no address");
        ensure!(
            prefixes.len() <= Bans::MOST,
            "that is more than {} addresses; put long lists in a [[deny]] rule's `from`",
            Bans::MOST
        );
        Ok(prefixes)
    }
}

/// Parses a line's first column. Other columns are ignored, unless they look like more addresses.
fn first_column(line: &str) -> Result<Option<Prefix>> {
    let line = line.split(['#', ';']).next().unwrap_or_default();
    let mut columns = line.split([' ', '\t', ',']).filter(|column| !column.is_empty());
    let prefix = columns.next().map(str::parse).transpose()?;
    let more = columns.map(|column| column.trim_start_matches('-')).find(|rest| !rest.is_empty());
    ensure!(
        more.is_none_or(|more| !more.starts_with('/') && more.parse::<Prefix>().is_err()),
        "it holds more than one address or prefix; put each on a line of its own, and write a range as prefixes"
    );
    Ok(prefix)
}

#[derive(clap::Args)]
pub(super) struct Ban {
    #[command(flatten)]
    targets: Targets,
    /// For how long, or "ever"
    #[arg(long = "for", value_name = "TIME", default_value = "1h", value_parser = ban_time)]
    time: BanTime,
    /// Whose ban this is, such as a fail2ban jail's. It replaces only this owner's earlier ban, and
    /// the address stays banned while any owner's ban runs [default: operator]
    #[arg(long, value_name = "NAME", value_parser = owner, conflicts_with = "fleet")]
    owner: Option<Owner>,
    /// Why, for `limiter bans` and the audit log
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,
    /// Ban even the gateway, a resolver or this SSH connection
    #[arg(long)]
    force: bool,
}

/// `None` means for ever. A plain `Option` would make clap treat the argument as optional.
#[derive(Clone)]
struct BanTime(Option<Duration>);

fn ban_time(text: &str) -> Result<BanTime> {
    Ok(BanTime(if ["ever", "forever"].contains(&text) {
        None
    } else {
        Some(parse_duration(text)?)
    }))
}

fn owner(text: &str) -> Result<Owner> {
    let length = text.chars().count();
    ensure!((1..=MAX_OWNER_CHARS).contains(&length), "write 1 to {MAX_OWNER_CHARS} characters");
    Ok(text.to_owned().into())
}

pub(super) fn reason(text: &str) -> Result<String> {
    ensure!(text.chars().count() <= MAX_REASON_CHARS, "keep it to {MAX_REASON_CHARS} characters");
    Ok(text.into())
}

impl Ban {
    pub(super) fn change(self) -> Result<Change> {
        Ok(Change::Ban {
            prefixes: self.targets.read()?,
            time: self.time.0,
            reason: self.reason,
            force: self.force,
            owner: self.owner,
        })
    }
}

#[derive(clap::Args)]
pub(super) struct Unban {
    #[command(flatten)]
    targets: Targets,
    /// Lift only this owner's bans, and not every owner's
    #[arg(long, value_name = "NAME", value_parser = owner, conflicts_with = "fleet")]
    owner: Option<Owner>,
}

impl Unban {
    pub(super) fn change(self) -> Result<Change> {
        Ok(Change::Unban { prefixes: self.targets.read()?, owner: self.owner })
    }
}
