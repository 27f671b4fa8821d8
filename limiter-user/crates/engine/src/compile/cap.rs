//! Brings debts down to a burst that a reload has made smaller.

use limiter_common::abi::{Atomic64, Meter};

/// Forgives what a bucket owes beyond a new, smaller burst.
pub struct Cap {
    meter: Meter,
    ceiling: u64,
}

impl Cap {
    pub fn new(meter: Meter, now: u64) -> Self {
        Self { meter, ceiling: meter.bounds(now).max_tat }
    }

    /// Whether no packet under the new meter could have written this word. The clock is read after
    /// the word, since packets go on paying meanwhile.
    pub fn exceeded_by(&self, word: u64, now: impl Fn() -> u64) -> bool {
        word > self.ceiling && word > self.meter.bounds(now()).max_tat
    }

    pub fn apply(&self, words: &[Atomic64], now: impl Fn() -> u64) {
        for word in words {
            let seen = word.load();
            if self.exceeded_by(seen, &now) {
                // A lost swap means that time has cured it and a packet has paid.
                let _ = word.compare_exchange(seen, self.ceiling);
            }
        }
    }
}
