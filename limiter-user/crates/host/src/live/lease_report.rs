//! Defines the part of `limiter status` that shows a host's leases.

use std::fmt;

use limiter_engine::report::{
    figures::{burst, rate},
    table::Table,
};
use limiter_policy::{RuleName, Unit};
use serde::{Deserialize, Serialize};

/// One fleet limit on one host, as its kernel has it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HostLease {
    pub limit: RuleName,
    pub unit: Unit,
    pub state: LeaseState,
    /// The rate in force, or `None` on an open fallback.
    pub share: Option<f64>,
    pub burst: Option<u64>,
    /// The fallback's rate, or `None` if the fallback is open.
    pub fallback: Option<f64>,
    /// The seconds since the last lease was requested, if there has been one.
    pub lease_age: Option<f64>,
    pub expires_in: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LeaseState {
    /// The limit is waiting for its first lease.
    Enrolling,
    Leased,
    Fallback,
}

/// Prints leases as a table.
pub(crate) struct HostLeases<'a>(pub &'a [HostLease]);

impl fmt::Display for HostLeases<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let mut table = Table::new(&["FLEET LIMIT", ">SHARE", ">BURST", ">FALLBACK", "LEASE"]);
        for it in self.0 {
            let [share, fallback] = [it.share, it.fallback]
                .map(|amount| amount.map_or("open".into(), |amount| rate(amount, it.unit)));
            let burst = it.burst.map_or("".into(), |amount| burst(amount, it.unit));
            let lease = match (it.state, it.lease_age) {
                (LeaseState::Leased, Some(age)) => {
                    format!("{age:.1}s old, {:.1}s left", it.expires_in)
                }
                (LeaseState::Fallback, Some(age)) => {
                    format!("ON FALLBACK; the last is {age:.0}s old")
                }
                (LeaseState::Fallback, None) => "ON FALLBACK; none yet".into(),
                _ => format!("enrolling; on fallback in {:.1}s", it.expires_in),
            };
            table.row([it.limit.as_str(), &share, &burst, &fallback, &lease]);
        }
        write!(f, "\n{table}")
    }
}
