//! What commands report. Each is one value: its JSON through serde, its table through `Display`.

mod adaptive;
mod bans;
mod buckets;
pub mod budgets;
mod changes;
mod check;
mod doctor;
mod drops;
mod explanation;
pub mod figures;
pub mod fleet;
mod outcomes;
mod probe;
pub mod replay;
mod requests;
mod status;
pub mod table;
mod tally;
mod traffic;

pub use adaptive::AdaptiveRate;
pub use bans::{BanList, ListedBan};
pub use buckets::{Balance, BucketList, Key, ListedBucket};
pub use changes::{Changed, Outcome, Reloaded, RuleChange};
pub use check::Check;
pub use doctor::{Diagnosis, Finding, Health};
pub use drops::Drops;
pub use explanation::{Cause, Explanation, Fate, MetRule, Standing};
pub use outcomes::OutcomeTally;
pub use probe::Probe;
pub use requests::{RequestCounts, RequestRuleTally, RequestTally};
pub use status::{Guarded, Status, Successor};
pub use tally::{RuleTally, Tally};
pub use traffic::{Facets, Heavy, Ranking, Traffic, View, Views, Volume};
