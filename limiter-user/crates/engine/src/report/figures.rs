//! Formats numbers for people to read.

use limiter_policy::Unit;

/// Groups the digits: `1,234,567`.
pub fn grouped(number: u64) -> String {
    let digits = number.to_string();
    let groups: Vec<_> = digits.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    groups.join(",")
}

/// Rounds to three figures and a suffix: `1.23M`.
pub fn scaled(number: f64) -> String {
    let (mut number, mut suffixes) = (number, ["", "k", "M", "G", "T"].as_slice());
    while number >= 999.5 && suffixes.len() > 1 {
        (number, suffixes) = (number / 1000.0, &suffixes[1..]);
    }
    let decimals = usize::from(number < 99.95) + usize::from(number < 9.995);
    let digits = format!("{number:.decimals$}");
    let digits =
        if decimals > 0 { digits.trim_end_matches('0').trim_end_matches('.') } else { &digits };
    format!("{digits}{}", suffixes[0])
}

/// Formats a rate as `1.5k/s`, `6/h` or `200Mbit/s`.
pub fn rate(per_second: f64, unit: Unit) -> String {
    match unit {
        Unit::Bytes => format!("{}bit/s", scaled(per_second * 8.0)),
        Unit::Packets if per_second == 0.0 || per_second >= 1.0 => {
            format!("{}/s", scaled(per_second))
        }
        Unit::Packets => format!("{}/h", scaled(per_second * 3600.0)),
    }
}

/// Puts a number before its noun: `1 rule`, `2 rules`.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(number), if number == 1 { "" } else { "s" })
}

/// Formats a burst as packets or as bytes.
pub fn burst(amount: u64, unit: Unit) -> String {
    match unit {
        Unit::Packets => grouped(amount),
        Unit::Bytes => format!("{}B", scaled(amount as f64)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_read_well_at_every_boundary() {
        assert_eq!([0, 999, 1000, 1_234_567].map(grouped), ["0", "999", "1,000", "1,234,567"]);
        let scaled = [0.0, 0.5, 10.0, 100.0, 999.4, 999.6, 1234.0, 20_000_000.0].map(scaled);
        assert_eq!(scaled, ["0", "0.5", "10", "100", "999", "1k", "1.23k", "20M"]);
    }
}
