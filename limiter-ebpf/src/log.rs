//! The program's own log lines, which reach the daemon through aya-log.

use aya_log_ebpf::info;

use crate::maps;

/// Each CPU logs at most one line in this time, however many keys it bans.
const LOG_INTERVAL_NS: u64 = 10_000_000_000;

/// This is a global subprogram, so that the verifier walks the formatting once.
#[inline(never)]
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "C" fn limiter_log_ban(high: u64, low: u64, family: u64, now: u64) -> u32 {
    let Some(next_log) = maps::next_log_time().filter(|time| time.load() <= now) else { return 0 };
    next_log.store(now + LOG_INTERVAL_NS);
    if family == 0 {
        info!((), "a rule has banned {:i}; `limiter bans` lists all bans", (high >> 32) as u32);
    } else {
        let address: [u8; 16] = bytemuck::must_cast([high.to_be(), low.to_be()]);
        info!((), "a rule has banned {:i}; `limiter bans` lists all bans", address);
    }
    0
}
