//! Keeps a reading for a while, and a costly one for longer.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use nix::time::ClockId;

/// However often it is asked for, a reading takes at most one part in this many of a CPU.
const THRIFT: u32 = 100;
/// The least that a failure is kept, whatever a success is.
const FAILURE_LASTS: Duration = Duration::from_millis(100);

pub struct Cache<T> {
    lifetime: Duration,
    kept: Mutex<Option<(Instant, Result<T, String>)>>,
}

impl<T: Clone> Cache<T> {
    pub fn new(lifetime: Duration) -> Self {
        Self { lifetime, kept: Mutex::new(None) }
    }

    /// Callers that come during a reading wait for it, and share it.
    pub fn get(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        kept.take_if(|(expiry, _)| *expiry <= Instant::now());
        let (_, reading) = kept.get_or_insert_with(|| {
            let start = cpu_time();
            let reading = read().map_err(|error| format!("{error:#}"));
            let least = if reading.is_ok() { self.lifetime } else { FAILURE_LASTS };
            (Instant::now() + least.max((cpu_time() - start) * THRIFT), reading)
        });
        reading.clone().map_err(|why| anyhow!(why))
    }
}

fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().expect("Linux times its threads").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_is_shared_until_it_expires() {
        let cache = Cache::new(Duration::from_secs(3600));
        assert_eq!([1, 2].map(|value| cache.get(|| Ok(value)).unwrap()), [1, 1]);
        cache.kept.lock().unwrap().as_mut().unwrap().0 = Instant::now();
        assert_eq!(cache.get(|| Ok(3)).unwrap(), 3);
    }
}
