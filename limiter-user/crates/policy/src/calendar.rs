//! Computes the days, weeks and months that a quota runs for.

use std::fmt;

use jiff::{Timestamp, ToSpan, tz::TimeZone};
use serde::{Deserialize, Serialize};

use super::{Mistake, duration::DAY, text::quoted, vocabulary::look_up};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cycle {
    Day,
    /// A week starts on Monday.
    Week,
    Month,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Calendar {
    pub cycle: Cycle,
    /// The time zone's name in the tz database.
    pub timezone: String,
}

impl Cycle {
    const ALL: [(&str, Self); 3] =
        [("day", Self::Day), ("week", Self::Week), ("month", Self::Month)];

    pub(crate) fn parse(word: &str) -> Result<Self, Mistake> {
        look_up("calendar period", word.trim(), &Self::ALL)
    }

    /// Returns the cycle's usual length in nanoseconds.
    pub fn nominal(self) -> u64 {
        [DAY, 7 * DAY, 30 * DAY][self as usize]
    }
}

impl fmt::Display for Cycle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Self::ALL[*self as usize].0)
    }
}

pub(crate) fn timezone(name: &str) -> Result<String, Mistake> {
    let zone = TimeZone::get(name.trim()).ok();
    zone.as_ref().and_then(TimeZone::iana_name).map(str::to_owned).ok_or_else(|| {
        Mistake::new(
            format!("unknown time zone {}", quoted(name)),
            "write one that `timedatectl list-timezones` lists, such as \"Europe/Berlin\"",
        )
    })
}

impl Calendar {
    /// Returns when the next day, week or month begins. Both times are Unix nanoseconds.
    pub fn next_start(&self, after: u64) -> u64 {
        let by_calendar = || -> Result<Timestamp, jiff::Error> {
            let zone = TimeZone::get(&self.timezone)?;
            let date =
                Timestamp::from_nanosecond(after.into())?.to_zoned_datetime(zone.clone()).date();
            let first = match self.cycle {
                Cycle::Day => date.tomorrow()?,
                Cycle::Week => date.nth_weekday(1, jiff::civil::Weekday::Monday)?,
                Cycle::Month => date.first_of_month().checked_add(1.month())?,
            };
            Ok(first.to_zoned_datetime(zone)?.timestamp())
        };
        // Where clocks go back across midnight, the next date may have begun once already.
        let start = by_calendar().ok().and_then(|start| start.as_nanosecond().try_into().ok());
        start.filter(|&start| start > after).unwrap_or(after.saturating_add(self.cycle.nominal()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_starts_at_local_midnight_across_daylight_saving_and_month_ends() {
        let unix = |time: &str| time.parse::<Timestamp>().unwrap().as_nanosecond() as u64;
        for (cycle, timezone, after, start) in [
            (Cycle::Day, "Europe/Berlin", "2026-03-28T23:00Z", "2026-03-29T22:00Z"),
            (Cycle::Day, "Europe/Berlin", "2026-10-24T22:00Z", "2026-10-25T23:00Z"),
            // This day has no midnight.
            (Cycle::Day, "America/Sao_Paulo", "2018-11-03T12:00Z", "2018-11-04T03:00Z"),
            (Cycle::Week, "UTC", "2026-12-28T00:00Z", "2027-01-04T00:00Z"),
            (Cycle::Week, "Asia/Kolkata", "2026-12-27T18:29Z", "2026-12-27T18:30Z"),
            (Cycle::Month, "UTC", "2028-01-31T23:59Z", "2028-02-01T00:00Z"),
            (Cycle::Month, "UTC", "2028-02-29T12:00Z", "2028-03-01T00:00Z"),
            (Cycle::Month, "America/New_York", "2027-01-01T04:59Z", "2027-01-01T05:00Z"),
        ] {
            let calendar = Calendar { cycle, timezone: timezone.into() };
            assert_eq!(calendar.next_start(unix(after)), unix(start), "{timezone} {after}");
        }
    }
}
