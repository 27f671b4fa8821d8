//! Keeps an operator from cutting the host off: finds what it depends on, and tells which of
//! that a policy or a ban would drop.

mod judge;
mod lifeline;
mod network;
mod survey;

pub use judge::{check_ban, check_policy};
pub use lifeline::{Lifeline, Ssh};
pub use network::Network;
pub use survey::survey;
