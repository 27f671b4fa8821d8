//! Waits for conditions, so that tests work on a machine of any speed.

use std::time::{Duration, Instant};
use std::{fs, thread};

/// How long anything may take, a whole demo included, on a machine that is busy with other tests.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// Returns true if this is the emulated machine of `cargo xtask guest`.
pub fn in_guest() -> bool {
    fs::read_to_string("/proc/cmdline").is_ok_and(|words| words.contains("limiter.guest"))
}

/// Returns as soon as `condition` holds.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Polls `look` until it returns a value.
#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let patience = if in_guest() { 5 * PATIENCE } else { PATIENCE };
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < patience, "waited {patience:?} in vain until {what}");
        // Polls slow down during a long wait, since many conditions spawn a process.
        thread::sleep(
            (start.elapsed() / 10).clamp(Duration::from_millis(10), Duration::from_millis(100)),
        );
    }
}

/// Returns the result of the first `attempt` that takes less than `limit`. A slower attempt may have
/// hit one of limiter's own timeouts, so its result is discarded.
#[track_caller]
pub fn within<T>(limit: Duration, mut attempt: impl FnMut() -> T) -> T {
    wait_for(&format!("an attempt takes less than {limit:?}"), || {
        let (start, result) = (Instant::now(), attempt());
        (start.elapsed() < limit).then_some(result)
    })
}
