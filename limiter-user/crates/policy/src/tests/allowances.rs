//! Tests how algorithms, quotas, costs and fleet budgets are read.

use super::{mistakes::assert_refused, *};

#[test]
fn each_way_of_counting_is_said_in_words() {
    for (keys, words) in [
        ("rate = '5/10min'\nalgorithm = 'sliding-log'", "5 packets/10min, counted exactly"),
        ("rate = '1MB/s'\nalgorithm = 'leaky-bucket'", "1 MB/s, evenly spaced"),
        (
            "quota = '2TB/month'\ntimezone = 'europe/berlin'",
            "2 TB a calendar month (Europe/Berlin)",
        ),
        ("quota = '10/week'\ncost = 2", "10 packets a calendar week (UTC), at a cost of 2"),
        ("rate = '1k/s'\nscope = 'fleet'\nfallback = '50/s'", "on its own admits 50 packets/s"),
    ] {
        let said = limit(&format!("per = 'total'\n{keys}")).allowance();
        assert!(said.contains(words), "{said}");
    }
}

#[test]
fn a_fallback_has_its_part_of_the_burst() {
    for (fallback, burst) in [("100/s", 30), ("6000/min", 30), ("1/h", 1)] {
        let keys = format!(
            "per = 'total'\nrate = '1k/s'\nburst = 300\nscope = 'fleet'\nfallback = '{fallback}'"
        );
        assert_eq!(limit(&keys).fleet, Some(Fallback::Rate(fallback.parse().unwrap(), burst)));
    }
}

#[test]
fn what_cannot_be_counted_is_refused_at_its_key() {
    for (keys, words) in [
        ("rate = '1/s'\nalgorithm = 'sliding'", "unknown algorithm"),
        ("rate = '9/s'\nalgorithm = 'fixed-window'\nburst = 3", "has no effect"),
        ("algorithm = 'sliding-log'\nrate = '33/min'", "at most 32"),
        ("algorithm = 'sliding-log'\nrate = '1MB/s'", "cannot count bytes"),
        ("algorithm = 'fixed-window'\nrate = '100B/s'", "smaller than one full frame"),
        ("rate = '5/s'\ncost = 6", "never has room"),
        ("rate = '5/s'\ncost = 0", "not a weight"),
        ("quota = '1TB/year'", "unknown calendar period"),
        ("quota = '1TB'", "has no period"),
        ("quota = '0/day'", "is zero"),
        ("quota = '1TB/day'\ntimezone = 'Europe/Berln'", "unknown time zone"),
        ("quota = '1TB/day'\ntimezone = '../../etc/passwd'", "unknown time zone"),
        ("quota = '1TB/day'\nrate = '1/s'", "write two limits"),
        ("rate = '1/s'\ntimezone = 'UTC'", "has no effect"),
        ("rate = '1/s'\nfallback = 'open'", "add scope"),
        ("rate = '9/s'\nscope = 'fleet'\nfallback = '10/s'", "more than all of it"),
        ("rate = '9/s'\nscope = 'fleet'\nfallback = '1kB/s'", "count different things"),
        ("quota = '9/day'\nfallback = 'open'\nscope = 'fleet'", "is a token bucket"),
    ] {
        assert_refused("limit", &format!("per = 'total'\n{keys}"), words);
    }
    let keys = "per = 'source'\nrate = '9/s'\nfallback = 'open'\nscope = 'fleet'";
    assert_refused("limit", keys, "cannot share a bucket for each sender");
}
