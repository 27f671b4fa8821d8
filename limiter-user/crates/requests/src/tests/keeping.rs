//! Nothing mints credit: not a full table, a reload, a new rate or a restart.

use super::*;

fn by_key(allowance: &str) -> String {
    rule("r", &format!("per = {{ header = 'X-Key' }}; {allowance}"))
}

fn with(key: impl std::fmt::Display) -> String {
    format!("{ANYONE} x-key={key}")
}

#[test]
fn a_full_table_never_stops_limiting() {
    for allowance in ALLOWANCES {
        let mut court = Court::new(&by_key(allowance));
        let mut passed = [0; 1500];
        for _ in 0..6 {
            (0..).zip(&mut passed).for_each(|(key, passed)| *passed += court.passes(&with(key), 1));
        }
        assert!(passed.iter().all(|passed| (1..=4).contains(passed)), "{allowance}");
    }
}

#[test]
fn a_reload_keeps_what_is_spent_up_to_the_new_burst() {
    for allowance in ALLOWANCES {
        let mut court = Court::new(&by_key(allowance));
        assert_eq!(
            [("a", 3), ("b", 4)].map(|(key, count)| court.passes(&with(key), count)),
            [3, 4]
        );
        assert!(court.reload(&by_key(&allowance.replace('4', "9"))).is_empty(), "{allowance}");
        assert_eq!(court.passes(&with("a"), 20), 6, "{allowance}");
        assert!(court.reload(&by_key(&allowance.replace('4', "2"))).is_empty(), "{allowance}");
        assert_eq!(
            ["a", "b", "c"].map(|key| court.passes(&with(key), 9)),
            [0, 0, 2],
            "{allowance}"
        );
    }
}

#[test]
fn a_new_key_or_algorithm_starts_full_and_the_reload_says_so() {
    let mut court = Court::new(&by_key(ALLOWANCES[0]));
    for policy in [by_key(ALLOWANCES[1]), by_key(ALLOWANCES[1]).replace("X-Key", "X-Other")] {
        court.passes(ANYONE, 9);
        assert_eq!(court.reload(&policy), ["r"]);
        assert_eq!(court.passes(ANYONE, 9), 4);
    }
}

#[test]
fn a_key_that_changes_tier_takes_what_it_has_spent_along() {
    for allowance in ALLOWANCES {
        let own = allowance.split(';').next().unwrap().replace('4', "9");
        let policy = |member: &str| {
            by_key(&format!(
                "{allowance}; [[request.tier]]; name = 'pro'; keys = '{member}'; {own}"
            ))
        };
        let mut court = Court::new(&policy("a"));
        assert_eq!(["a", "b"].map(|key| court.passes(&with(key), 3)), [3, 3]);
        court.reload(&policy("b"));
        assert_eq!(["a", "b"].map(|key| court.passes(&with(key), 20)), [1, 6], "{allowance}");
    }
}

#[test]
fn a_rate_that_is_moved_earns_from_then_on() {
    let mut court = Court::new(&by_key("rate = '10/s'"));
    assert_eq!(court.passes(ANYONE, 99), 10);
    court.wait(200 * MS);
    court.judge.set_rate(&"r".parse().unwrap(), "2/s".parse().unwrap(), court.at).unwrap();
    assert_eq!(court.passes(ANYONE, 99), 2);
    court.wait(2 * SECOND);
    assert_eq!(court.passes(ANYONE, 99), 4);
}

#[test]
fn a_quota_that_is_lowered_for_a_while_forgives_nothing() {
    let policy = |tier: &str| {
        by_key(&format!(
            "rate = '10/s'; adaptive = {{ floor = '1/s', cpu-pressure = '40%' }}; \
             [[request.tier]]; name = '{tier}'; keys = 'a'; quota = '100/month'"
        ))
    };
    let set_rate = |court: &mut Court, rate: &str| {
        court.judge.set_rate(&"r".parse().unwrap(), rate.parse().unwrap(), court.at).unwrap();
    };
    let mut court = Court::new(&policy("pro"));
    assert_eq!(court.passes(&with("a"), 60), 60);
    set_rate(&mut court, "1/s");
    assert_eq!(court.passes(&with("a"), 10), 0);
    set_rate(&mut court, "10/s");
    assert_eq!(court.passes(&with("a"), 10), 10);

    set_rate(&mut court, "1/s");
    court.reload(&policy("plus"));
    assert_eq!(court.passes(&with("a"), 100), 30);
}

#[test]
fn a_restart_keeps_what_is_spent_whatever_the_clocks_did_meanwhile() {
    for allowance in ALLOWANCES {
        let mut court = Court::new(&by_key(allowance));
        court.wait(40 * 24 * HOUR + 7 * SECOND);
        assert_eq!(court.passes(ANYONE, 3), 3);
        let saved = Judge::save(0, |work| work(&mut court.judge, court.at));
        let saved = serde_json::from_str(&serde_json::to_string(&saved).unwrap()).unwrap();
        let left = |unix: u64| {
            let mut court =
                Court::resuming(&by_key(allowance), &saved, Moment { now: 1 << 60, unix });
            court.passes(ANYONE, 9)
        };
        let unix = court.at.unix;
        let times = [unix + SECOND, unix - 900 * HOUR, unix + 900 * HOUR];
        assert_eq!(times.map(left), [1, 1, 4], "{allowance}");
    }
}
