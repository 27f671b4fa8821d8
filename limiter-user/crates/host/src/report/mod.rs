//! What commands report. Each is one value: its JSON through serde, its table through `Display`.

mod adaptive;
mod requests;
mod status;
mod traffic;

pub(crate) use crate::live::lease_report::HostLeases;
pub use crate::live::lease_report::{HostLease, LeaseState};
pub use adaptive::AdaptiveRate;
pub use requests::{RequestCounts, RequestRuleTally, RequestTally};
pub use status::{Guarded, Status, Successor};
pub use traffic::{Facets, Heavy, Ranking, Traffic, View, Views, Volume};
