//! Turns a quota's calendar into windows. An expiring meter holds the current period and the next.
//! Until it is renewed, any later period is taken to be as long as that next one.

use limiter_common::abi::{ExpiringMeter, Meter};
use limiter_policy::Calendar;

use super::Moment;

/// Makes a new quota's expiring meter, in the period that contains `at`.
pub fn first(calendar: &Calendar, configured: &Meter, at: Moment) -> ExpiringMeter {
    two_periods(
        calendar,
        configured,
        configured.bounds(at.now).virtual_now,
        calendar.next_start(at.unix),
        at,
    )
}

/// Makes the expiring meter that follows `old`, which has the same calendar.
///
/// A period that has begun keeps its end. The next lasts at least half its usual time, so that no
/// step of the wall clock opens two periods in a row.
pub fn renew(
    calendar: &Calendar,
    configured: &Meter,
    old: &ExpiringMeter,
    at: Moment,
) -> ExpiringMeter {
    let meter = old.at(at.now);
    let mut virtual_now = meter.bounds(at.now).virtual_now;
    if at.now < old.ends {
        return ExpiringMeter {
            ends: old.ends,
            ..two_periods(calendar, configured, virtual_now, at.unix_at(old.ends), at)
        };
    }
    let began = at.unix_at(meter.window_end(at.now) - meter.window);
    let mut ends = calendar.next_start(began + calendar.cycle.nominal() / 2);
    // A month that was shorter than the one before it has ended without a renewal.
    if ends <= at.unix {
        (virtual_now, ends) = (virtual_now + configured.whole, calendar.next_start(at.unix));
    }
    two_periods(calendar, configured, virtual_now, ends, at)
}

fn two_periods(
    calendar: &Calendar,
    configured: &Meter,
    virtual_now: u64,
    ends_unix: u64,
    at: Moment,
) -> ExpiringMeter {
    let next = calendar.next_start(ends_unix + calendar.cycle.nominal() / 2);
    let ends = at.time_at(ends_unix);
    ExpiringMeter {
        ends,
        record: [0; 7],
        during: Meter { origin: at.now, base: virtual_now, window: ends - at.now, ..*configured },
        after: Meter {
            origin: ends,
            base: virtual_now + configured.whole,
            window: next - ends_unix,
            ..*configured
        },
    }
}
