//! The keys that budgets take, and what is in them.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use limiter_engine::compile::BudgetId;
use serde::{Deserialize, Serialize};

use crate::{
    Entry, Name, decode, keys,
    lease::{Config, Fallbacks, Lease, Outlook, Report},
};

/// Room for a demand and a debt on each rule of the largest policy.
const LARGEST_REPORT: usize = 512 << 10;
/// A watch is on a prefix, and without this `web1` would hear all that is said to `web10`.
const LEASE_SUFFIX: &str = "/lease";

// These two are under `keys::ELECTION`.
/// The revision of this key is the epoch. Every write of an allocator's depends on it.
pub const EPOCH: &str = "epoch";
pub const SEAT: &str = "leader";

pub fn epoch_key() -> String {
    format!("{}{EPOCH}", keys::ELECTION)
}

pub fn seat_key() -> String {
    format!("{}{SEAT}", keys::ELECTION)
}

pub fn config_key() -> String {
    format!("{}budgets", keys::CONFIG)
}

pub fn report_key(member: &Name) -> String {
    format!("{}{member}", keys::REPORTS)
}

pub fn lease_key(member: &str) -> String {
    format!("{}{member}{LEASE_SUFFIX}", keys::LEASES)
}

/// Whose lease is under this name in [`keys::LEASES`].
pub fn leaseholder(name: &str) -> Option<&str> {
    name.strip_suffix(LEASE_SUFFIX)
}

/// What the leading allocator writes, over and over, to show that it is at work.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    /// `None` once it has stepped down.
    pub allocator: Option<String>,
    /// How long the others must let this go unchanged before they take over.
    pub patience_ms: u64,
    /// For people to read. No decision rests on a date.
    pub written: Timestamp,
    pub outlooks: BTreeMap<BudgetId, Outlook>,
    /// A region's share of its upstream's budgets.
    pub granted: Fallbacks,
}

#[derive(Serialize, Deserialize)]
pub struct Page {
    pub lease: Lease,
    /// When its request was first answered, for people to read.
    pub renewed: Timestamp,
}

pub fn read_report(entry: &Entry) -> Result<Report> {
    ensure!(entry.value.len() <= LARGEST_REPORT, "it is over {LARGEST_REPORT} bytes long");
    decode(&entry.value)
}

pub fn read_config(entry: Option<&Entry>) -> Result<Config> {
    let config = entry.map(|entry| decode(&entry.value)).transpose();
    let key = config_key();
    let why = || format!("cannot read {key}; use a newer limiter, or delete that key");
    Ok(config.with_context(why)?.unwrap_or_default())
}
