//! Defines the messages between members and the allocator. Their serialised names are shared with
//! hosts of earlier releases.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Allocation, BudgetId, Fallbacks};

/// The rate at which traffic comes to each of a member's fleet limits, in the unit of a share's
/// rate.
pub type Demand = BTreeMap<BudgetId, u64>;

/// A number that puts all leases in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Serial {
    /// The leader term, which rises with every election.
    pub epoch: u64,
    pub number: u64,
}

/// Identifies one request. Only the member that made it knows when that was, by its own clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RequestId {
    /// A random number, chosen when the member's process starts.
    pub session: u32,
    pub number: u64,
}

impl RequestId {
    pub(super) fn supersedes(self, earlier: Self) -> bool {
        self.session != earlier.session || self.number > earlier.number
    }
}

/// A member's request for a lease. Nothing in it is trusted further than the member's own share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Report {
    #[serde(rename = "ask")]
    pub request: RequestId,
    pub demand: Demand,
    /// The lease that is in force. No earlier one will ever be in force again.
    pub enforced: Serial,
    /// The fallbacks that the member could still use, where they are larger than that lease allows.
    #[serde(rename = "keeps", default, skip_serializing_if = "BTreeMap::is_empty")]
    pub retained: Fallbacks,
}

/// The allocator's answer to a member, which is also that member's entry in the ledger.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Lease {
    pub serial: Serial,
    /// The newest version of the policy that its budgets come from.
    pub policy: u64,
    /// The lease expires `duration_ms` after the member made this request.
    #[serde(rename = "ask")]
    pub request: RequestId,
    #[serde(rename = "term_ms")]
    pub duration_ms: u32,
    /// For how long after it was written this lease, or an earlier one, may be in force. It is zero
    /// once the member has let them all run out.
    pub held_ms: u32,
    #[serde(rename = "accounts")]
    pub allocations: BTreeMap<BudgetId, Allocation>,
}
