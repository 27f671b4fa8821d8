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
        let mut fixture = Fixture::new(&by_key(allowance));
        let mut passed = [0; 1500];
        for _ in 0..6 {
            (0..)
                .zip(&mut passed)
                .for_each(|(key, passed)| *passed += fixture.passes(&with(key), 1));
        }
        assert!(passed.iter().all(|passed| (1..=4).contains(passed)), "{allowance}");
    }
}

#[test]
fn a_reload_keeps_what_is_spent_up_to_the_new_burst() {
    for allowance in ALLOWANCES {
        let mut fixture = Fixture::new(&by_key(allowance));
        assert_eq!(
            [("a", 3), ("b", 4)].map(|(key, count)| fixture.passes(&with(key), count)),
            [3, 4]
        );
        assert!(fixture.reload(&by_key(&allowance.replace('4', "9"))).is_empty(), "{allowance}");
        assert_eq!(fixture.passes(&with("a"), 20), 6, "{allowance}");
        assert!(fixture.reload(&by_key(&allowance.replace('4', "2"))).is_empty(), "{allowance}");
        assert_eq!(
            ["a", "b", "c"].map(|key| fixture.passes(&with(key), 9)),
            [0, 0, 2],
            "{allowance}"
        );
    }
}

/// Between them, these set every key of a request rule that is counted on one host.
const VARIANTS: [&str; 33] = [
    "per = 'source'; rate = '20/day'",
    "per = 'source'; rate = '30/day'; burst = 25",
    "per = 'source'; rate = '100M/s'; burst = 20",
    "per = 'source'; rate = '20/day'; cost = 2; costs = { '/export' = 3 }",
    "per = 'source'; rate = '20/day'; method = 'GET'; path = '/a'; except-path = '/a/b'",
    "per = 'source'; rate = '20/day'; from = '192.0.2.0/24'; except-from = '192.0.2.9'",
    "per = 'source'; rate = '20/day'; mode = 'shadow'",
    "per = 'source'; rate = '20/day'; ban = '1h'; ban-after = 3",
    "per = 'source'; rate = '20/day'; adaptive = { floor = '2/day', cpu-pressure = '40%' }",
    "per = 'source'; rate = '20/day'; algorithm = 'leaky-bucket'; wait = '2s'; queue = 5",
    "per = 'source'; rate = '20/day'; algorithm = 'fixed-window'",
    "per = 'source'; rate = '20/h'; algorithm = 'fixed-window'",
    "per = 'source'; rate = '20/day'; algorithm = 'sliding-window'",
    "per = 'source'; rate = '20/day'; algorithm = 'sliding-log'",
    "per = 'source'; rate = '30/h'; algorithm = 'sliding-log'",
    "per = 'source'; quota = '20/day'",
    "per = 'source'; quota = '20/month'; timezone = 'Asia/Tokyo'",
    "per = 'source'; rate = '20/day'; ipv4-prefix = 31",
    "per = 'source'; rate = '20/day'; ipv6-prefix = 56",
    "per = 'source'; rate = '20/day'; TIER; name = 'a'; from = '192.0.2.1'; rate = '30/day'",
    "per = 'source'; rate = '20/day'; TIER; name = 'a'; from = '192.0.2.2'; rate = '30/day'",
    "per = 'source'; rate = '20/day'; TIER; name = 'a'; from = '192.0.2.1'; quota = '30/day'",
    "per = 'source'; rate = '20/day'; TIER; name = 'b'; from = '192.0.2.1'; rate = '30/day'",
    "per = 'prefix'; rate = '20/day'",
    "per = 'total'; rate = '20/day'",
    "per = { header = 'X-Other' }; rate = '20/day'",
    "per = { header = 'X-Key' }; rate = '20/day'",
    "per = { header = 'X-Key' }; quota = '20/day'",
    "per = { header = 'X-Key' }; rate = '20/day'; TIER; name = 'a'; keys = '1'; rate = '30/day'",
    "per = { header = 'X-Key' }; rate = '20/day'; TIER; name = 'a'; keys = '2'; rate = '30/day'",
    "per = { header = 'X-Key' }; rate = '20/day'; TIER; name = 'a'; keys = '1'; quota = '30/day'",
    "per = { header = 'X-Key' }; rate = '20/day'; TIER; name = 'b'; keys = '1'; rate = '30/day'",
    "per = { header = 'X-Key' }; quota = '20/day'; TIER; name = 'a'; keys = '2'; quota = '30/day'",
];

#[test]
fn a_reload_resets_exactly_the_buckets_that_it_reports() {
    let policies = VARIANTS.map(|keys| rule("r", &keys.replace("TIER", "[[request.tier]]")));
    let check_clients = |fixture: &mut Fixture| {
        [1, 2, 3].map(|it| fixture.ask(&format!("192.0.2.{it} GET /a x-key={it}")).checks.remove(0))
    };
    for (old, new) in policies.iter().flat_map(|old| policies.iter().map(move |new| (old, new))) {
        let mut fixture = Fixture::new(old);
        let before = check_clients(&mut fixture);
        let reset = fixture.reload(new).pop();
        let (after, fresh) = (check_clients(&mut fixture), check_clients(&mut Fixture::new(new)));
        for ((before, after), fresh) in before.iter().zip(after).zip(fresh) {
            let moved = before.allowance.tier != after.allowance.tier;
            let reported = match &reset {
                None => false,
                Some(Reset::All | Reset::UnlessInRedis) => true,
                Some(Reset::ExceptMovedKeys) => !moved,
                Some(Reset::Only { tier_changers, .. }) if moved => *tier_changers,
                Some(Reset::Only { tiers, .. }) => tiers.contains(&after.allowance.tier),
            };
            let is_full = (after.verdict, after.balance) == (fresh.verdict, fresh.balance);
            assert_eq!(is_full, reported, "{reset:?} from\n{old}to\n{new}for {after:?}");
        }
    }
}

#[test]
fn a_start_reports_no_reset_for_buckets_that_it_restores() {
    let policy = by_key(ALLOWANCES[0]);
    let saved = Fixture::new(&policy).save(Extent::Everything);
    assert_eq!(Fixture::new("version = 1").load(&policy, &saved), []);
    assert_eq!(Fixture::new("version = 1").load(&by_key(ALLOWANCES[1]), &saved), [Reset::All]);
}

#[test]
fn saved_changes_hold_only_the_keys_that_changed_and_survive_a_reload() {
    for allowance in ALLOWANCES {
        let policy = by_key(allowance);
        let mut fixture = Fixture::new(&policy);
        (0..300).for_each(|key| assert_eq!(fixture.passes(&with(key), 1), 1));
        assert!(fixture.limiter.needs_snapshot());
        let mut saved = fixture.save(Extent::SlowBuckets);
        for key in [0, 0, 300] {
            fixture.reload(&policy);
            assert_eq!(fixture.passes(&with(key), 1), 1);
            assert!(!fixture.limiter.needs_snapshot());
            let changes = fixture.save(Extent::Changes);
            assert_eq!(changes.size(), fixture.save(Extent::Changes).size() + 1);
            saved.apply(changes);
        }
        let mut restarted = Fixture::resuming(&policy, &saved, fixture.at);
        assert_eq!([0, 1, 300, 301].map(|key| restarted.passes(&with(key), 9)), [1, 3, 3, 4]);
        assert!(!restarted.limiter.needs_snapshot());
        // A smaller burst lowers TATs all over the table, which changes alone cannot record.
        restarted.reload(&policy.replace('4', "2"));
        assert!(restarted.limiter.needs_snapshot(), "{allowance}");
    }
}

#[test]
fn a_key_that_changes_tier_takes_what_it_has_spent_along() {
    for allowance in ALLOWANCES {
        let larger = allowance.split(';').next().unwrap().replace('4', "9");
        let policy = |member: &str| {
            by_key(&format!(
                "{allowance}; [[request.tier]]; name = 'pro'; keys = '{member}'; {larger}"
            ))
        };
        let mut fixture = Fixture::new(&policy("a"));
        assert_eq!(["a", "b"].map(|key| fixture.passes(&with(key), 3)), [3, 3]);
        fixture.reload(&policy("b"));
        assert_eq!(["a", "b"].map(|key| fixture.passes(&with(key), 20)), [1, 6], "{allowance}");
    }
}

#[test]
fn an_adapted_rate_applies_only_from_then_on() {
    let mut fixture = Fixture::new(&by_key("rate = '10/s'"));
    assert_eq!(fixture.passes(ANYONE, 99), 10);
    fixture.wait(200 * MS);
    fixture.limiter.set_rate(&"r".parse().unwrap(), "2/s".parse().unwrap(), fixture.at).unwrap();
    assert_eq!(fixture.passes(ANYONE, 99), 2);
    fixture.wait(2 * SECOND);
    assert_eq!(fixture.passes(ANYONE, 99), 4);
}

#[test]
fn a_quota_that_is_lowered_for_a_while_forgives_nothing() {
    let policy = |tier: &str| {
        by_key(&format!(
            "rate = '10/s'; adaptive = {{ floor = '1/s', cpu-pressure = '40%' }}; \
             [[request.tier]]; name = '{tier}'; keys = 'a'; quota = '100/month'"
        ))
    };
    let set_rate = |fixture: &mut Fixture, rate: &str| {
        fixture.limiter.set_rate(&"r".parse().unwrap(), rate.parse().unwrap(), fixture.at).unwrap();
    };
    let mut fixture = Fixture::new(&policy("pro"));
    assert_eq!(fixture.passes(&with("a"), 60), 60);
    set_rate(&mut fixture, "1/s");
    assert_eq!(fixture.passes(&with("a"), 10), 0);
    set_rate(&mut fixture, "10/s");
    assert_eq!(fixture.passes(&with("a"), 10), 10);

    set_rate(&mut fixture, "1/s");
    fixture.reload(&policy("plus"));
    assert_eq!(fixture.passes(&with("a"), 100), 30);
}

#[test]
fn a_restart_keeps_what_is_spent_whatever_the_clocks_did_meanwhile() {
    for allowance in ALLOWANCES {
        let mut fixture = Fixture::new(&by_key(allowance));
        fixture.wait(40 * 24 * HOUR + 7 * SECOND);
        assert_eq!(fixture.passes(ANYONE, 3), 3);
        let saved = fixture.save(Extent::Everything);
        let left = |unix: u64| {
            let mut fixture =
                Fixture::resuming(&by_key(allowance), &saved, Moment { now: 1 << 60, unix });
            fixture.passes(ANYONE, 9)
        };
        let unix = fixture.at.unix;
        let times = [unix + SECOND, unix - 900 * HOUR, unix + 900 * HOUR];
        assert_eq!(times.map(left), [1, 1, 4], "{allowance}");
    }
}
