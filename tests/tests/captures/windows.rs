//! Tests that windows and quotas in `replay` follow the capture's own dates.

use limiter_lab::packet::udp;
use limiter_tests::scene::rules::limit;

use crate::{
    SECOND,
    fixtures::{Workdir, pcap, warns},
};

/// Returns a capture of twenty packets at each of these Unix times.
fn bursts(seconds: &[u64]) -> Vec<u8> {
    let burst = |&second: &u64| vec![(second * SECOND, udp().build()); 20];
    pcap(&seconds.iter().flat_map(burst).collect::<Vec<_>>())
}

#[test]
fn a_comparison_shows_the_fixed_windows_double_burst() {
    let policy =
        |kind| limit("ten", &format!("per = 'source'; rate = '10/min'; algorithm = '{kind}'"));
    let dir = Workdir::new(&policy("sliding-window"));
    dir.write("fixed.toml", policy("fixed-window"));
    let minute = 1_800_000_000;
    let report = dir.replay(bursts(&[minute - 1, minute + 1]), "--compare fixed.toml");
    assert_eq!([&report["passed"], &report["compare"]["newly_passed"]], [10, 10]);
    let report = dir.replay(bursts(&[minute + 1, minute + 3]), "--compare fixed.toml");
    assert_eq!([&report["passed"], &report["compare"]["newly_passed"]], [10, 0]);
}

#[test]
fn a_quota_starts_again_at_the_captures_local_midnight() {
    let dir =
        Workdir::new(&limit("day", "per = 'total'; quota = '7/day'; timezone = 'Asia/Tokyo'"));
    // 2027-01-15T15:00Z
    let midnight = 1_800_025_200;
    let times =
        [midnight - 50_000, midnight - 1, midnight, midnight + 86_399, midnight + 9 * 86_400];
    assert_eq!(dir.replay(bursts(&times), "")["passed"], 21);
}

#[test]
fn a_fleets_limit_has_the_whole_budget_and_says_so() {
    let keys = "per = 'total'; rate = '15/h'; scope = 'fleet'; fallback = 'closed'";
    let report = Workdir::new(&limit("all", keys)).replay(bursts(&[1_800_000_000]), "");
    assert_eq!(report["passed"], 15);
    assert!(warns(&report, "has all of it here"));
}
