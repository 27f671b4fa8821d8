//! What members and the allocator write to each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{Account, BudgetId, Fallbacks};

/// The rate at which packets come to each of a member's fleet limits, as in a share.
pub type Demand = BTreeMap<BudgetId, u64>;

/// Orders all leases.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Serial {
    /// Rises with every election.
    pub epoch: u64,
    pub number: u64,
}

/// Names a moment on a member's clock, which only that member can read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ask {
    /// Drawn at random when the member's process starts.
    pub session: u32,
    pub number: u64,
}

impl Ask {
    pub(super) fn supersedes(self, earlier: Self) -> bool {
        self.session != earlier.session || self.number > earlier.number
    }
}

/// A member's request for a lease. Nothing in it is trusted further than the member's own share.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub ask: Ask,
    pub demand: Demand,
    /// This lease is in force, and no earlier one ever will be again.
    pub enforced: Serial,
    /// Where the member could still fall back on more than that lease allows.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub keeps: Fallbacks,
}

/// A member's page in the ledger.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lease {
    pub serial: Serial,
    /// The newest version of the policy that its budgets come from.
    pub policy: u64,
    /// It expires `term_ms` after the member made this request.
    pub ask: Ask,
    pub term_ms: u32,
    /// How long after it was written this lease or an earlier one may be in force. Zero once the
    /// member has let them run out.
    pub held_ms: u32,
    pub accounts: BTreeMap<BudgetId, Account>,
}
