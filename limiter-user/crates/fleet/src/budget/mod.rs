//! Budgets in the store: the allocator that [`lease`](crate::lease) describes, and its members' and
//! operators' side.

mod control;
mod election;
mod operate;
mod records;
mod reign;
mod survey;
mod uplink;

pub use control::{Control, Upstream};
pub use operate::Order;
pub use survey::survey;
pub use uplink::Uplink;
