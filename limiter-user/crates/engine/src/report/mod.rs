//! What commands report. Each is one value: its JSON through serde, its table through `Display`.

mod bans;
mod buckets;
mod changes;
mod explanation;
pub mod figures;
mod outcomes;
mod probe;
pub mod table;
mod tally;

pub use bans::{BanList, ListedBan, first_of};
pub use buckets::{Balance, BucketList, Key, ListedBucket};
pub use changes::{Changed, Outcome, Reloaded, Reset, RuleChange};
pub use explanation::{Cause, Explanation, Fate, MetRule, RuleState};
pub use outcomes::OutcomeTally;
pub use probe::Probe;
pub use tally::{RuleTally, Tally, growth, standing};
