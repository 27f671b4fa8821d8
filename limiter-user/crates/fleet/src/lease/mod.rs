//! One budget for many hosts. Nothing here does I/O or reads a clock.
//!
//! A [`Holder`] asks with a [`Report`], and the [`Allocator`] answers with a [`Lease`]. The leases in
//! the store are the ledger: what they count as held never sums past the budget, in rate or in
//! burst, and no member has more in force than its lease counts. Times are nanoseconds on the
//! monotonic clock of whoever is given them, and never travel.

mod account;
mod allocator;
mod budget;
mod config;
mod demand;
mod divide;
mod holder;
mod message;
#[cfg(test)]
mod simulation;

pub use account::{Account, Grant};
pub use allocator::{Allocator, Outlook, Write};
pub use budget::{Budget, Budgets, regional};
pub use config::{Config, Portion, Reserve, Standing};
pub use demand::Intake;
pub use holder::{Fallbacks, Holder, Tenure};
use limiter_engine::compile::{BudgetId, Share, Terms};
use limiter_policy::{MILLISECOND, SECOND};
pub use message::{Ask, Demand, Lease, Report, Serial};

/// A member asks this many times in a term, so that a lease outlasts an election.
const RENEWALS: u64 = 5;
