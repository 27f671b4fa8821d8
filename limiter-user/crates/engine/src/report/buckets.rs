//! Holds the report of `buckets`, and the balance of one bucket.

use std::{fmt, net::IpAddr};

use limiter_common::abi::{FlowKey, Meter};
use limiter_policy::{Prefix, RuleName, Unit};
use serde::{Deserialize, Serialize};

use super::{figures::grouped, table::Table};
use crate::compile::{Buckets, trie::Family};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BucketList {
    /// The emptiest bucket comes first.
    pub buckets: Vec<ListedBucket>,
    /// The number of buckets that were left out.
    pub more: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedBucket {
    pub rule: RuleName,
    #[serde(flatten)]
    pub balance: Balance,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Balance {
    pub key: Key,
    /// The whole packets or bytes that may pass now.
    pub balance: u64,
    pub burst: u64,
    pub unit: Unit,
}

/// A bucket's flow key, for display. A limit on the total has none of the fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Key {
    pub source: Option<Prefix>,
    pub source_port: Option<u16>,
    pub destination: Option<IpAddr>,
    pub port: Option<u16>,
}

impl Key {
    pub fn new(buckets: &Buckets, flow_key: &FlowKey) -> Self {
        let (per, ends) = (buckets.per, flow_key.packet());
        Self {
            source: buckets.source_of(flow_key),
            source_port: per.source_port.then(|| ends.source_port()),
            destination: per
                .destination
                .then(|| Family::BOTH[ends.header_family()].address(flow_key.destination)),
            port: per.port.then(|| ends.port()),
        }
    }

    /// Returns whether the key's source or destination overlaps `prefix`.
    pub fn touches(&self, prefix: Prefix) -> bool {
        [self.source, self.destination.map(Prefix::from)]
            .into_iter()
            .flatten()
            .any(|own| own.contains(prefix.first()) || prefix.contains(own.first()))
    }
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = [
            self.source.map(|source| source.to_string()),
            self.source_port.map(|port| format!("from port {port}")),
            self.destination.map(|address| format!("to {address}")),
            self.port.map(|port| format!("port {port}")),
        ];
        let parts: Vec<_> = parts.into_iter().flatten().collect();
        if parts.is_empty() { f.write_str("total") } else { f.write_str(&parts.join(" ")) }
    }
}

impl Balance {
    /// Works out a key's balance from the TATs of its sub-buckets.
    pub fn new(
        buckets: &Buckets,
        flow_key: &FlowKey,
        meter: &Meter,
        tats: &[u64],
        now: u64,
    ) -> Self {
        let gauge = &buckets.gauge;
        // A leased limit has its share's burst, not the policy's.
        let burst = if meter.floor > 0 && meter.token > 0 {
            meter.burst / meter.token
        } else {
            gauge.burst
        };
        Self {
            key: Key::new(buckets, flow_key),
            balance: meter.balance(now, |sub_bucket| tats[sub_bucket as usize]).min(burst),
            burst,
            unit: gauge.rate.unit,
        }
    }

    /// Formats the balance, as in `3 of 40 packets`.
    pub fn amount(&self) -> String {
        let unit = if self.unit == Unit::Bytes { "bytes" } else { "packets" };
        format!("{} of {} {unit}", grouped(self.balance), grouped(self.burst))
    }
}

impl fmt::Display for BucketList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.buckets.is_empty() {
            return writeln!(f, "No buckets");
        }
        let mut table = Table::new(&["RULE", "KEY", ">BALANCE"]);
        for ListedBucket { rule, balance } in &self.buckets {
            table.row([rule.to_string(), balance.key.to_string(), balance.amount()]);
        }
        table.fmt(f)?;
        match self.more {
            0 => Ok(()),
            more => writeln!(f, "and {} more; use --rule, --address or --limit", grouped(more)),
        }
    }
}
