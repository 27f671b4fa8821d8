//! The decision on HTTP requests. It is given the time and does no I/O; `endpoint` serves it.
//! Times are nanoseconds.

mod account;
pub mod adaptive;
mod batches;
mod buckets;
mod client;
mod decision;
pub mod endpoint;
mod facts;
mod judge;
mod load;
mod offenders;
pub mod saved;
mod table;
#[cfg(test)]
mod tests;

pub use batches::Grant;
pub use buckets::Bid;
use client::Proxies;
pub use decision::{Allowance, Claim, Decision, Question, Room, Standing};
pub use judge::{Judge, Step};
pub use load::Saved;
