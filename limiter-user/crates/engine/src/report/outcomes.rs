//! Reports how many packets were rejected, redirected and marked.

use limiter_common::abi::Outcomes;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutcomeTally {
    /// The dropped packets that were answered with a reset or an ICMP error.
    pub rejected: u64,
    /// The dropped packets that were sent out of another interface.
    pub redirected: u64,
    /// The passed packets that were given another DSCP.
    pub marked: u64,
    /// The passed packets that were left unmarked because the rule is in shadow or disabled.
    pub would_mark: u64,
}

impl OutcomeTally {
    pub fn named(&self) -> [(&'static str, u64); 4] {
        let Self { rejected, redirected, marked, would_mark } = *self;
        [
            ("rejected", rejected),
            ("redirected", redirected),
            ("marked", marked),
            ("would_mark", would_mark),
        ]
    }

    pub fn zip(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            rejected: join(self.rejected, other.rejected),
            redirected: join(self.redirected, other.redirected),
            marked: join(self.marked, other.marked),
            would_mark: join(self.would_mark, other.would_mark),
        }
    }
}

impl From<Outcomes> for OutcomeTally {
    fn from(Outcomes { rejected, redirected, marked, would_mark }: Outcomes) -> Self {
        Self { rejected, redirected, marked, would_mark }
    }
}
