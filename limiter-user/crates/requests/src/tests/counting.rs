//! How requests are matched, keyed, counted and refused.

use super::*;

#[test]
fn every_algorithm_refuses_for_exactly_as_long_as_it_says() {
    let leaky = "rate = '4/min'; algorithm = 'leaky-bucket'; wait = '30s'; queue = 1";
    for allowance in ALLOWANCES.into_iter().chain([leaky]) {
        let mut fixture = Fixture::new(&rule("r", &format!("per = 'source'; {allowance}")));
        fixture.wait(1234 * MS);
        assert_eq!(
            fixture.passes(ANYONE, 9),
            if allowance == leaky { 2 } else { 4 },
            "{allowance}"
        );
        let time = fixture.ask(ANYONE).refusal().unwrap().retry_after_ns().unwrap();
        fixture.wait(time - 1);
        assert_eq!(fixture.passes(ANYONE, 1), 0, "{allowance}");
        fixture.wait(1);
        assert_eq!(fixture.passes(ANYONE, 1), 1, "{allowance}");
    }
}

#[test]
fn a_refused_request_is_charged_to_no_rule_and_counted_under_one() {
    let policy = rule("each", "per = 'source'; rate = '2/day'")
        + &rule("all", "per = 'total'; rate = '5/day'");
    let mut fixture = Fixture::new(&policy);
    assert_eq!(fixture.passes(ANYONE, 100), 2);
    assert_eq!(fixture.passes("192.0.2.2 GET /", 100), 2);
    assert_eq!(fixture.passes("192.0.2.3 GET /", 100), 1);
    let tally = fixture.tally();
    let dropped = ["each", "all"].map(|name| tally.rule(name).unwrap().counts.dropped);
    assert_eq!((tally.passed, tally.counts.dropped, dropped), (5, 295, [196, 99]));
}

#[test]
fn no_spelling_of_an_address_or_a_key_is_a_second_identity() {
    let mut fixture =
        Fixture::new(&rule("r", "per = { header = 'Authorization' }; rate = '1/day'"));
    for (first, others) in [
        ("192.0.2.1 GET /", ["::ffff:192.0.2.1 GET /", "192.0.2.1:9 GET / authorization="]),
        ("2001:db8::1 GET /", ["2001:db8::2 GET /", "192.0.2.8,2001:db8::1 GET /"]),
        (
            "192.0.2.1 GET / authorization=Bearer+k",
            ["192.0.2.2 GET / authorization=bearer+++k+", "192.0.2.3 GET / authorization=k"],
        ),
    ] {
        assert_eq!(fixture.passes(first, 2), 1, "{first}");
        assert_eq!(others.map(|other| fixture.passes(other, 1)), [0, 0], "{first}");
    }
}

#[test]
fn a_key_that_is_too_long_or_comes_twice_is_refused_unless_in_shadow() {
    let policy = rule("r", "per = { header = 'X-Key' }; rate = '9/day'");
    let long = format!("x-key={}", "k".repeat(8193));
    for keys in ["x-key=a x-key=b", "x-key= x_key=b", &long] {
        let request = format!("{ANYONE} {keys}");
        assert_eq!(Fixture::new(&policy).ask(&request).refusal().unwrap().verdict, Verdict::BadKey);
        assert_eq!(Fixture::new(&format!("{policy}mode = 'shadow'")).passes(&request, 1), 1);
    }
}

#[test]
fn a_word_beside_a_token_makes_no_new_key() {
    let mut fixture =
        Fixture::new(&rule("r", "per = { header = 'Authorization' }; rate = '9/day'"));
    for value in ["Bearer+k+1", "Bearer+1+k", "Bearer+k\t1"] {
        let decision = fixture.ask(&format!("{ANYONE} authorization={value}"));
        assert_eq!(decision.checks[0].verdict, Verdict::BadKey, "{value}");
    }
}

#[test]
fn a_quota_that_nobody_uses_for_months_still_reopens_on_the_first() {
    let mut fixture = Fixture::new(&rule("r", "per = 'source'; quota = '4/month'"));
    // To 30 March, which is more than two Februaries after 1 February, and then to 1 April.
    for days in [0, 74, 2] {
        fixture.wait(days * 24 * HOUR);
        assert_eq!(fixture.passes(ANYONE, 9), 4, "{days}");
    }
}

#[test]
fn a_rule_matches_the_requests_that_it_names_and_ambiguous_ones() {
    let keys = "per = 'total'; rate = '9/s'; method = ['get', 'DELETE']; path = '/api/'; \
                except-path = '/api/health'; except-from = '198.51.100.0/24'";
    let mut fixture = Fixture::new(&rule("r", keys));
    for (request, matches) in [
        ("192.0.2.1 GET /api/x", true),
        ("192.0.2.1 HEAD /api/x", true),
        ("192.0.2.1 POST /api/x x-http-method-override=delete", true),
        ("192.0.2.1 GET /api/health/../x", true),
        ("192.0.2.1 GET /x x-forwarded-uri=/y", true),
        ("192.0.2.1", true),
        ("192.0.2.1 POST /api/x", false),
        ("192.0.2.1 GET /x", false),
        ("192.0.2.1 GET /api/health", false),
        ("198.51.100.1 GET /api/x", false),
    ] {
        assert_eq!(!fixture.ask(request).checks.is_empty(), matches, "{request}");
    }
}

#[test]
fn tiers_and_costs_set_how_many_pass() {
    let keys = "per = { header = 'X-Key' }; rate = '12/day'; cost = 2; costs = { '/export' = 5 }; \
                [[request.tier]]; name = 'pro'; keys = ['gold']; rate = '40/day'";
    let by_address = "path = '/office'; per = 'prefix'; rate = '1/day'; \
                      [[request.tier]]; name = 'ours'; from = '10.0.0.0/8'; rate = '3/day'";
    let mut fixture = Fixture::new(&(rule("r", keys) + &rule("s", by_address)));
    assert_eq!(fixture.passes("192.0.2.1 GET / x-key=tin", 99), 6);
    assert_eq!(fixture.passes("192.0.2.1 GET / x-key=gold", 99), 20);
    assert_eq!(fixture.passes("192.0.2.1 GET /x/../export x-key=lead", 99), 2);
    assert_eq!(fixture.passes("192.0.2.1 GET / x-key=lead", 99), 1);
    assert_eq!(
        ["192.0.2.1", "10.0.0.1"].map(|it| fixture.passes(&format!("{it} GET /office"), 9)),
        [1, 3]
    );
}

#[test]
fn a_leaky_bucket_spaces_requests_up_to_its_wait_and_its_queue() {
    for (bounds, passing) in [("wait = '350ms'", 4), ("queue = 2", 3), ("queue = 0", 1)] {
        let keys = format!("per = 'total'; rate = '10/s'; algorithm = 'leaky-bucket'; {bounds}");
        let mut fixture = Fixture::new(&rule("r", &keys));
        let passed = (0..9).map(|_| fixture.ask(ANYONE)).filter(|it| it.refusal().is_none());
        let delays = Vec::from_iter(passed.map(|decision| decision.delay()));
        assert_eq!(delays, Vec::from_iter((0..passing).map(|place| place * 100 * MS)), "{bounds}");
    }
}

#[test]
fn a_rule_in_shadow_or_disabled_counts_and_neither_refuses_nor_delays() {
    let keys = "per = 'total'; rate = '1/s'; algorithm = 'leaky-bucket'";
    let mut fixtures =
        [keys, keys, &format!("{keys}; mode = 'shadow'")].map(|it| Fixture::new(&rule("r", it)));
    fixtures[0].limiter.shadow = true;
    assert!(fixtures[1].limiter.switch(&"r".parse().unwrap(), true));
    for mut fixture in fixtures {
        assert!(
            (0..5).map(|_| fixture.ask(ANYONE)).all(|it| it.refusal().is_none() && it.delay() == 0)
        );
        assert_eq!(fixture.tally().rule("r").unwrap().counts.would_drop, 3);
    }
}

#[test]
fn a_quota_warns_once_at_80_percent_and_reopens_at_local_midnight() {
    let mut fixture =
        Fixture::new(&rule("r", "per = 'source'; quota = '10/day'; timezone = 'Asia/Tokyo'"));
    for wait in [7 * HOUR, 24 * HOUR, 24 * HOUR] {
        let warned = (1..=12).filter(|_| fixture.ask(ANYONE).checks[0].nears_quota);
        assert_eq!(Vec::from_iter(warned), [8]);
        assert_eq!(fixture.tally().rules[0].quota_used, Some(1.0));
        assert_eq!(fixture.ask(ANYONE).refusal().unwrap().verdict, Verdict::RetryAfter(wait));
        fixture.wait(wait);
        assert_eq!(fixture.tally().rules[0].quota_used, Some(0.0));
    }
}

#[test]
fn only_a_client_that_ignores_refusals_is_queued_for_a_ban_and_never_a_proxy() {
    let policy = "proxies = ['10.0.0.1', '2001:db8:1::1']\n".to_owned()
        + &rule("r", "per = 'source'; rate = '1/min'; ban = '10m'; ban-after = 5");
    let banned = |client: &str, gap: u64| {
        let mut fixture = Fixture::new(&policy);
        (0..200).find_map(|round| {
            fixture.wait(if round % 2 == 0 { gap } else { 0 });
            fixture.ask(client);
            fixture.offenders().pop()
        })
    };
    assert_eq!(banned("192.0.2.1", 100 * MS).as_deref(), Some("192.0.2.1"));
    assert_eq!(banned("2001:db8:2::1", 100 * MS).as_deref(), Some("2001:db8:2::/64"));
    assert_eq!(banned("192.0.2.1", 61 * SECOND), None);
    for near_a_proxy in ["10.0.0.1", "2001:db8:1::2", "127.0.0.1"] {
        assert_eq!(banned(near_a_proxy, 100 * MS), None, "{near_a_proxy}");
    }
}

#[test]
fn sixty_thousand_clients_that_offend_together_are_all_queued_for_a_ban() {
    let keys = "per = 'source'; rate = '1/day'; ban = '10m'; ban-after = 2";
    let mut fixture = Fixture::new(&rule("r", keys));
    for _ in 0..4 {
        for client in 0..60_000 {
            fixture.ask(&std::net::Ipv4Addr::from_bits(0x0a00_0000 + client).to_string());
        }
        fixture.wait(SECOND);
    }
    assert_eq!(fixture.offenders().len(), 60_000);
}

#[test]
fn a_nat64_client_counts_matches_and_is_banned_as_its_ipv4_address() {
    let keys = "per = 'source'; rate = '1/day'; except-from = '203.0.113.0/24'; \
                ban = '10m'; ban-after = 1";
    let mut fixture = Fixture::new(&format!("nat64 = '2001:db8:64::/96'\n{}", rule("r", keys)));
    for (client, passing) in [
        ("64:ff9b::c000:201", 1),
        ("64:ff9b::c633:6401", 1),
        ("192.0.2.1", 0),
        ("2001:db8:64::c633:6401", 0),
        ("2001:db8:64::cb00:7101", 3),
    ] {
        assert_eq!(fixture.passes(client, 3), passing, "{client}");
    }
    fixture.wait(SECOND);
    fixture.ask("64:ff9b::c000:201");
    assert_eq!(fixture.offenders(), ["192.0.2.1"]);
}
