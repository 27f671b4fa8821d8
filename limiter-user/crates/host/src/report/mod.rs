//! What commands report. Each is one value: its JSON through serde, its table through `Display`.

mod adaptive;
mod leases;
mod requests;
mod status;
mod traffic;

pub use adaptive::AdaptiveRate;
pub use leases::{HostLease, HostLeases, LeaseState};
pub use requests::{RequestCounts, RequestRuleTally, RequestTally};
pub use status::{Guarded, Status, Successor};
pub use traffic::{Facets, Heavy, Ranking, Traffic, View, Views, Volume};
