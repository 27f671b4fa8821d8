//! The decision on HTTP requests. It is given the time and does no I/O; `endpoint` serves it.
//! Times are nanoseconds.

mod account;
mod batches;
mod buckets;
mod client;
mod decision;
mod facts;
mod judge;
mod load;
mod strikes;
mod table;
#[cfg(test)]
mod tests;

pub use batches::Grant;
pub use buckets::Bid;
use client::Proxies;
pub use decision::{Allowance, Claim, Decision, Question, Room, Standing};
pub use judge::{Judge, Step};
pub use load::Saved;
