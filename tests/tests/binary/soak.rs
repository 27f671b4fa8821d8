//! A few seconds of `cargo xtask soak`.

use std::time::Duration;

#[test]
fn a_short_soak_keeps_the_bounds_and_leaks_nothing() {
    let report = limiter_tests::soak::soak(Duration::from_secs(4), Some(1024));
    println!("{report}");
    assert!(report.faults.is_empty() && report.disruptions.kills > 0);
    let [client, forged, ..] = &report.streams[..] else { panic!("streams are missing") };
    assert!(client.passed > 100 && client.passed < client.sent, "the client was never limited");
    assert!(forged.passed > 1024, "the table was never full");
}
