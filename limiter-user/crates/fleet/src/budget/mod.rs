//! Runs the logic of [`lease`](crate::lease) over etcd: the allocator's election and rounds, a
//! member's client, and operators' commands.

mod client;
mod command;
mod control;
mod election;
mod leader_term;
mod records;
mod report;
mod survey;

pub use client::LeaseClient;
pub use command::Command;
pub use control::{Control, Upstream};
pub(crate) use report::Holdings;
pub use report::Survey;
pub use survey::survey;
