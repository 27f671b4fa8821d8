//! Fuzzes the rate parser: a rate that is accepted is in range, and survives being printed.
#![no_main]

use limiter_policy::{Rate, Unit};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Ok(rate) = text.parse::<Rate>() else { return };
    let range = match rate.unit {
        Unit::Packets => 0.999 / 86_400.0..=1.001e9,
        Unit::Bytes => 0.999..=62.501e9,
    };
    assert!(range.contains(&rate.per_second()), "{rate:?}");

    let again: Rate = rate.to_string().parse().expect("a printed rate can be read");
    let cross = |a: Rate, b: Rate| u128::from(a.amount) * u128::from(b.period_ns);
    assert_eq!((again.unit, cross(again, rate)), (rate.unit, cross(rate, again)), "{rate}");
});
