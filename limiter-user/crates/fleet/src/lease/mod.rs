//! Divides one budget among many members, each a host or a region. Nothing here does I/O or reads a
//! clock.
//!
//! A [`Holder`] sends a [`Report`], and the [`Allocator`] answers with a [`Lease`]. The leases in
//! the store are the *ledger*. The shares that they count as held never add up to more than the
//! budget, in rate or in burst, and no member has more in force than its lease counts.
//!
//! Times are nanoseconds on the caller's monotonic clock, and are never sent to another machine.

mod allocation;
mod allocator;
mod budget;
mod config;
mod demand;
mod divide;
mod holder;
mod message;
#[cfg(test)]
mod simulation;

pub(crate) use allocation::Allocation;
pub use allocation::Grant;
pub(crate) use allocator::{Allocator, BudgetState, Write};
pub(crate) use budget::{Budget, Budgets, regional};
pub use config::Portion;
pub(crate) use config::{Config, MemberConfig, Reserve};
pub use demand::DemandEstimator;
pub(crate) use holder::Holder;
pub use holder::{Fallbacks, HeldLease};
use limiter_engine::compile::{BudgetId, LeaseTerms, Share};
use limiter_policy::{MILLISECOND, SECOND};
pub use message::{Demand, Serial};
pub(crate) use message::{Lease, Report, RequestId};

/// A member renews this many times within one lease duration, so that a lease outlasts an election.
const RENEWALS: u64 = 5;
