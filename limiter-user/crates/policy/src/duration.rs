//! Reads and writes durations such as "1h30m".

use std::time::Duration;

use super::text::quoted;
use super::{Mistake, decimal};

// These are in nanoseconds, the unit of the decision's clock.
pub const MICROSECOND: u64 = 1000;
pub const MILLISECOND: u64 = 1000 * MICROSECOND;
pub const SECOND: u64 = 1000 * MILLISECOND;
pub const DAY: u64 = 86_400 * SECOND;

/// Each unit's nanoseconds and names: first its name in a duration, then its name in a rate.
const UNITS: [(u64, &[&str]); 7] = [
    (DAY, &["d", "day", "days"]),
    (3_600 * SECOND, &["h", "hour", "hours", "hr"]),
    (60 * SECOND, &["m", "min", "mins", "minute", "minutes"]),
    (SECOND, &["s", "s", "sec", "secs", "second", "seconds"]),
    (MILLISECOND, &["ms", "ms"]),
    (MICROSECOND, &["us", "us", "µs"]),
    (1, &["ns", "ns"]),
];

/// Reads "500ms", "90s", "10m", "1.5h", "1h30m" or "2d". Zero is refused.
pub fn parse_duration(text: &str) -> Result<Duration, Mistake> {
    let mut total = 0u64;
    let mut rest = text;
    loop {
        let (number, after) = decimal::split(rest)?;
        let name;
        (name, rest) =
            after.split_at(after.find(|c: char| c.is_ascii_digit()).unwrap_or(after.len()));
        let part = number.scaled(unit(name.trim())?.into(), 1);
        let whole = u64::try_from(part.numerator).ok().filter(|_| part.denominator == 1);
        let sum = whole.and_then(|part| total.checked_add(part));
        total = sum.ok_or_else(|| decimal::too_many_digits(text))?;
        if rest.is_empty() {
            break;
        }
    }
    if total == 0 {
        return Err(Mistake::new("the time is zero", "write a longer one, such as \"1s\""));
    }
    Ok(Duration::from_nanos(total))
}

/// Writes `duration` exactly, in the largest unit that divides it.
pub fn format_duration(duration: Duration) -> String {
    if duration.is_zero() {
        return "0s".to_owned();
    }
    let (count, names) = in_largest_unit(duration.as_nanos());
    format!("{count}{}", names[0])
}

/// Writes what follows the slash in a rate.
pub(crate) fn format_period(nanoseconds: u64) -> String {
    match in_largest_unit(nanoseconds.into()) {
        (1, names) => names[1].to_owned(),
        (count, names @ ["d" | "h", ..]) => format!("{count}{}", names[2]),
        (count, names) => format!("{count}{}", names[1]),
    }
}

/// Returns the nanoseconds in the unit called `name`.
pub(crate) fn unit(name: &str) -> Result<u64, Mistake> {
    let found = UNITS.iter().find(|(_, names)| names.contains(&name));
    found.map(|&(nanoseconds, _)| nanoseconds).ok_or_else(|| {
        let message = match name {
            "" => "the unit of time is missing".to_owned(),
            _ => format!("unknown unit of time {}", quoted(name)),
        };
        Mistake::new(message, "write ms, s, min, hour or day")
    })
}

fn in_largest_unit(nanoseconds: u128) -> (u128, &'static [&'static str]) {
    let [.., smallest] = UNITS;
    let divides = |&(size, _): &(u64, _)| nanoseconds.is_multiple_of(size.into());
    let (size, names) = UNITS.into_iter().find(divides).unwrap_or(smallest);
    (nanoseconds / u128::from(size), names)
}
