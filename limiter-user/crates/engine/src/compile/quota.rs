//! Turns a calendar into windows. A term holds this window and the next, and any after those are
//! taken to be as long as the second until the term is renewed.

use limiter_common::abi::{ExpiringMeter, Meter};
use limiter_policy::Calendar;

use super::Moment;

/// The term for `whole`, a quota's meter, in the period that holds `at`.
pub fn first(calendar: &Calendar, whole: &Meter, at: Moment) -> ExpiringMeter {
    term(calendar, whole, whole.bounds(at.now).virtual_now, calendar.next_start(at.unix), at)
}

/// The term that goes on from `old`, a term of the same calendar.
///
/// A period that has begun ends when it was to end. The next lasts at least half its usual time,
/// so no step of the wall clock opens two in a row.
pub fn renew(calendar: &Calendar, whole: &Meter, old: &ExpiringMeter, at: Moment) -> ExpiringMeter {
    let meter = old.at(at.now);
    let mut level = meter.bounds(at.now).virtual_now;
    if at.now < old.ends {
        return ExpiringMeter {
            ends: old.ends,
            ..term(calendar, whole, level, at.unix_at(old.ends), at)
        };
    }
    let began = at.unix_at(meter.window_end(at.now) - meter.window);
    let mut ends = calendar.next_start(began + calendar.cycle.nominal() / 2);
    // A month that was shorter than the one before it has ended unnoticed.
    if ends <= at.unix {
        (level, ends) = (level + whole.whole, calendar.next_start(at.unix));
    }
    term(calendar, whole, level, ends, at)
}

fn term(
    calendar: &Calendar,
    whole: &Meter,
    level: u64,
    ends_unix: u64,
    at: Moment,
) -> ExpiringMeter {
    let next = calendar.next_start(ends_unix + calendar.cycle.nominal() / 2);
    let ends = at.time_at(ends_unix);
    ExpiringMeter {
        ends,
        record: [0; 7],
        during: Meter { origin: at.now, base: level, window: ends - at.now, ..*whole },
        after: Meter {
            origin: ends,
            base: level + whole.whole,
            window: next - ends_unix,
            ..*whole
        },
    }
}
