//! Defines the keys and values that budgets have in the store.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use limiter_engine::compile::BudgetId;
use serde::{Deserialize, Serialize};

use crate::{
    Entry, Name, decode, keys,
    lease::{BudgetState, Config, Fallbacks, Lease, Report},
};

/// This leaves room for a demand and a retained fallback on each rule of the largest policy.
const LARGEST_REPORT: usize = 512 << 10;
/// A watch is on a prefix, so without this suffix `web1` would also get the leases of `web10`.
const LEASE_SUFFIX: &str = "/lease";

// These two are under `keys::ELECTION`.
/// The revision of this key is the epoch. Every write of an allocator is conditional on it.
pub(crate) const EPOCH: &str = "epoch";
pub(crate) const LEADER: &str = "leader";

pub(crate) fn epoch_key() -> String {
    format!("{}{EPOCH}", keys::ELECTION)
}

pub(crate) fn leader_key() -> String {
    format!("{}{LEADER}", keys::ELECTION)
}

pub(crate) fn config_key() -> String {
    format!("{}budgets", keys::CONFIG)
}

pub(crate) fn report_key(member: &Name) -> String {
    format!("{}{member}", keys::REPORTS)
}

pub(crate) fn lease_key(member: &str) -> String {
    format!("{}{member}{LEASE_SUFFIX}", keys::LEASES)
}

/// Returns the member whose lease has this name under [`keys::LEASES`].
pub(crate) fn leaseholder(name: &str) -> Option<&str> {
    name.strip_suffix(LEASE_SUFFIX)
}

/// The record that the leading allocator rewrites as its heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct LeaderRecord {
    /// The leader's name, or `None` once it has stepped down.
    pub allocator: Option<String>,
    /// How long this record must go unchanged before another allocator takes over.
    #[serde(rename = "patience_ms")]
    pub election_timeout_ms: u64,
    /// This is only displayed. No decision depends on a wall clock.
    pub written: Timestamp,
    #[serde(rename = "outlooks")]
    pub states: BTreeMap<BudgetId, BudgetState>,
    /// A region's share of its upstream's budgets.
    pub granted: Fallbacks,
}

/// A member's lease, as the store holds it.
#[derive(Serialize, Deserialize)]
pub(crate) struct LeaseRecord {
    pub lease: Lease,
    /// When the member's request was first answered. This is only displayed.
    pub renewed: Timestamp,
}

pub(crate) fn read_report(entry: &Entry) -> Result<Report> {
    ensure!(entry.value.len() <= LARGEST_REPORT, "it is over {LARGEST_REPORT} bytes long");
    decode(&entry.value)
}

pub(crate) fn read_config(entry: Option<&Entry>) -> Result<Config> {
    let config = entry.map(|entry| decode(&entry.value)).transpose();
    let key = config_key();
    let why = || format!("cannot read {key}; use a newer limiter, or delete that key");
    Ok(config.with_context(why)?.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use serde::de::DeserializeOwned;
    use serde_json::{Value, from_value, json, to_value};

    use super::*;

    #[track_caller]
    fn assert_round_trip<T: Serialize + DeserializeOwned>(value: Value) {
        assert_eq!(to_value(from_value::<T>(value.clone()).unwrap()).unwrap(), value);
    }

    #[test]
    fn records_keep_the_field_names_that_released_hosts_use() {
        let (share, serial) = (json!({"rate": 5, "burst": 6}), json!({"epoch": 1, "number": 2}));
        let (request, time) = (json!({"session": 3, "number": 4}), "2030-01-31T02:00:00Z");
        let grant = json!({"share": share, "fallback": share});
        assert_round_trip::<Report>(json!({
            "ask": request, "demand": {"packets:dns": 7}, "enforced": serial,
            "keeps": {"packets:dns": share},
        }));
        assert_round_trip::<LeaseRecord>(json!({"renewed": time, "lease": {
            "serial": serial, "policy": 1, "ask": request, "term_ms": 8, "held_ms": 9,
            "accounts": {"packets:dns": {"grant": grant, "cut": {"from": grant, "serial": serial}}},
        }}));
        assert_round_trip::<LeaderRecord>(json!({
            "allocator": "a", "patience_ms": 10, "written": time, "granted": {"packets:dns": share},
            "outlooks": {"packets:dns": {
                "budget": {"whole": share, "fallback": share, "packet": 1, "policy": 1},
                "held_back": share, "crowded": true, "thin": false,
            }},
        }));
    }
}
