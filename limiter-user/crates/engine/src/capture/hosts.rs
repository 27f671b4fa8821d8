//! Selects the packets of a capture that given hosts received.

use limiter_policy::Prefix;

use super::{Direction, Record};

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Hosts {
    /// Keep only what this address or prefix received; may be repeated
    #[arg(long = "host", value_name = "ADDR", value_delimiter = ',')]
    pub prefixes: Vec<Prefix>,
}

impl Hosts {
    /// Returns true if no host is named. Then every packet counts that is not marked as sent.
    pub fn is_empty(&self) -> bool {
        self.prefixes.is_empty()
    }

    #[inline]
    pub fn received(&self, record: &Record) -> bool {
        let ours = |(_, to)| self.prefixes.iter().any(|prefix| prefix.contains(to));
        record.direction != Some(Direction::Sent)
            && (self.is_empty() || record.addresses().is_some_and(ours))
    }
}
