//! Rates and sizes as people write them.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Unit {
    Packets,
    Bytes,
}

/// Exactly `amount` packets or bytes every `period_ns` nanoseconds; neither is zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rate {
    pub amount: u64,
    pub period_ns: u64,
    pub unit: Unit,
}
