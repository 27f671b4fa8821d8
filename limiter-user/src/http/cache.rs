//! Caches a value for a fixed time, or for longer if it was expensive to compute.

use std::{
    sync::{Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use nix::time::ClockId;

/// A value is cached for this multiple of the CPU time that it took, which bounds its CPU share.
const CPU_SHARE: u32 = 100;
/// An error is cached for this long, whatever the lifetime of a value is.
const FAILURE_LIFETIME: Duration = Duration::from_millis(100);

pub(super) struct Cache<T> {
    lifetime: Duration,
    cached: Mutex<Option<(Instant, Result<T, String>)>>,
}

impl<T: Clone> Cache<T> {
    pub(super) fn new(lifetime: Duration) -> Self {
        Self { lifetime, cached: Mutex::new(None) }
    }

    /// Callers that arrive while `read` runs wait for it, and share its result.
    pub(super) fn get(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut cached = self.cached.lock().unwrap_or_else(PoisonError::into_inner);
        cached.take_if(|(expiry, _)| *expiry <= Instant::now());
        let (_, reading) = cached.get_or_insert_with(|| {
            let start = cpu_time();
            let reading = read().map_err(|error| format!("{error:#}"));
            let least = if reading.is_ok() { self.lifetime } else { FAILURE_LIFETIME };
            (Instant::now() + least.max((cpu_time() - start) * CPU_SHARE), reading)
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
        cache.cached.lock().unwrap().as_mut().unwrap().0 = Instant::now();
        assert_eq!(cache.get(|| Ok(3)).unwrap(), 3);
    }
}
