//! Compares the Redis script with the arithmetic of the XDP program, on a clock that the tests set.

use hyper::HeaderMap;
use limiter_engine::{
    compile::{Moment, TableSize},
    report::Reset,
};
use limiter_lab::Namespace;
use limiter_policy::{Policy, SECOND};
use limiter_requests::{
    CheckRequest, Decision, Limiter, Saved, Step, Verdict, endpoint::redis::script,
};
use limiter_tests::requests::Redis;

use crate::rule;

const MS: u64 = SECOND / 1000;
/// 2027-03-26 00:00 UTC, two days before Europe's clocks go forward.
const START: u64 = 1_806_019_200 * SECOND;

struct ScriptRunner {
    script: redis::Script,
    connection: redis::Connection,
    _server: Redis,
}

impl ScriptRunner {
    fn start(changes: &[(&str, &str)]) -> Self {
        let server = Redis::start(&Namespace::new().unwrap(), "").unwrap();
        let mut source = script::SOURCE.to_owned();
        let clock =
            [(r#"redis.call("TIME")"#, "{ ARGV[3], ARGV[4] }"), ("+ 1000\n", "+ 1000000\n")];
        for (old, new) in clock.iter().chain(changes) {
            assert_eq!(source.matches(old).count(), 1, "{old}");
            source = source.replace(old, new);
        }
        Self {
            script: redis::Script::new(&source),
            connection: server.connection(),
            _server: server,
        }
    }

    /// Uses a new limiter, which has no cached refusal and so always asks Redis.
    fn decide(&mut self, policy: &Policy, client: u32, path: &str, now: u64) -> Decision {
        let mut limiter = limiter(policy);
        let Step::Pending(pending) = ask(&mut limiter, client, path, now) else {
            panic!("not asked")
        };
        let mut call = self.script.key(script::SALT_KEY);
        call.arg("salt").arg(script::encode(&pending.checks, now));
        let reply = call.arg(now / SECOND).arg(now % SECOND / 1000).invoke(&mut self.connection);
        let grants = script::grants(&pending.checks, reply.unwrap());
        limiter.resume(pending, &grants, Moment::unix(now))
    }
}

fn policy(name: &str, keys: &str, scope: &str) -> Policy {
    let scope = if scope == "fleet" { "; scope = 'fleet'; fallback = 'closed'" } else { "" };
    rule(name, &format!("per = 'source'; {keys}{scope}")).parse().unwrap()
}

fn limiter(policy: &Policy) -> Limiter {
    let mut limiter = Limiter::new(TableSize::new(1024).unwrap());
    limiter.load(
        &policy.requests,
        &Saved::default(),
        || 0x9e37_79b9_7f4a_7c15,
        Moment::unix(START),
    );
    limiter
}

fn ask(limiter: &mut Limiter, client: u32, path: &str, now: u64) -> Step {
    let mut headers = HeaderMap::new();
    let client = std::net::Ipv4Addr::from_bits(0x0a00_0000 + client);
    headers.insert("x-forwarded-for", client.to_string().parse().unwrap());
    headers.insert("x-key", client.to_string().parse().unwrap());
    headers.insert("x-other", client.to_string().parse().unwrap());
    headers.insert("x-forwarded-uri", path.parse().unwrap());
    let request = CheckRequest { peer: [127, 0, 0, 1].into(), headers: &headers, may_wait: true };
    limiter.ask(&request, Moment::unix(now))
}

#[test]
fn the_script_agrees_with_the_core_on_every_algorithm() {
    const HOUR: u64 = 3600 * SECOND;
    // Each case has the usual gap between its requests. The large ones have products beyond 2^53.
    let cases = [
        ("rate = '7/s'; burst = 5; costs = { '/dear' = 3 }", 50 * MS),
        ("rate = '1.5/min'", 9 * SECOND),
        ("rate = '99999989/30days'; burst = 3000000; cost = 999983", 2 * HOUR),
        ("rate = '7/s'; algorithm = 'leaky-bucket'; queue = 3; costs = { '/dear' = 2 }", 50 * MS),
        ("rate = '7/s'; algorithm = 'fixed-window'; costs = { '/dear' = 3 }", 50 * MS),
        ("rate = '7/10s'; algorithm = 'sliding-window'; costs = { '/dear' = 3 }", 500 * MS),
        ("rate = '9999991/30days'; algorithm = 'sliding-window'; cost = 999983", 20 * HOUR),
        ("rate = '7/s'; algorithm = 'sliding-log'; cost = 2", 80 * MS),
        ("quota = '9/day'; timezone = 'Europe/Berlin'; costs = { '/dear' = 3 }", HOUR),
        ("quota = '9/month'; timezone = 'America/Sao_Paulo'", 20 * HOUR),
    ];
    let (mut runner, mut rng) = (ScriptRunner::start(&[]), fastrand::Rng::with_seed(53));
    for (number, (keys, gap)) in cases.into_iter().enumerate() {
        let [host, fleet] = ["host", "fleet"].map(|it| policy(&format!("r{number}"), keys, it));
        let (mut core, mut now, mut passed) = (limiter(&host), START, 0);
        for step in 0..400 {
            now += rng.u64(..=2 * gap / MS) * MS * if rng.u8(..60) == 0 { 30 } else { 1 };
            let path = ["/", "/", "/dear"][rng.usize(..3)];
            let Step::Decided(expected) = ask(&mut core, 1, path, now) else { unreachable!() };
            let (expected, found) =
                (&expected.checks[0], &runner.decide(&fleet, 1, path, now).checks[0]);
            let place =
                format!("{keys}, step {step}: {:?}, not {:?}", found.verdict, expected.verdict);
            match (expected.verdict, found.verdict) {
                // The core has a resolution of 16 µs.
                (Verdict::AllowAfter(a), Verdict::AllowAfter(b))
                | (Verdict::RetryAfter(a), Verdict::RetryAfter(b)) => {
                    assert!(a.abs_diff(b) <= 17_000, "{place}")
                }
                _ => panic!("{place}"),
            }
            let (expected, found) = (expected.balance.unwrap(), found.balance.unwrap());
            assert_eq!(found.remaining, expected.remaining, "{place}");
            assert!(found.full_in_secs.abs_diff(expected.full_in_secs) <= 1, "{place}: {found:?}");
            passed += u32::from(core.tally(Moment::unix(now)).passed > passed.into());
        }
        assert!((40..360).contains(&passed), "{keys} tries too little: {passed} passed");
    }
}

#[test]
fn neither_a_new_rate_nor_a_clock_that_goes_back_mints_credit() {
    let mut runner = ScriptRunner::start(&[]);
    let mut passes = |rate: &str, now: u64| {
        let policy = policy("r", &format!("rate = '{rate}'; burst = 10"), "fleet");
        (0..20).filter(|_| runner.decide(&policy, 1, "/", now).refusal().is_none()).count()
    };
    assert_eq!(passes("1/s", START), 10);
    assert_eq!(passes("1000/s", START + 3 * SECOND), 3);
    assert_eq!(passes("1000/s", START), 0);
    assert_eq!(passes("1000/s", START + 3 * SECOND + 2 * MS), 2);
}

#[test]
fn keys_in_redis_are_bounded_and_a_full_set_never_stops_limiting() {
    let mut runner = ScriptRunner::start(&[("SETS, WAYS = 8192, 32", "SETS, WAYS = 1, 8")]);
    let policy = policy("r", "rate = '3/min'", "fleet");
    for (now, clients) in [(START, 0..40), (START + 120 * SECOND, 40..80)] {
        let mut passed = vec![0; clients.len()];
        for _ in 0..5 {
            for (client, passed) in clients.clone().zip(&mut passed) {
                *passed += u32::from(runner.decide(&policy, client, "/", now).refusal().is_none());
            }
        }
        assert!(passed[..8] == [3; 8] && passed.iter().sum::<u32>() == 27, "{passed:?}");
        let fields = redis::cmd("HLEN").arg("limiter:1:r:bucket:0").query(&mut runner.connection);
        assert_eq!(fields, Ok(9));
    }
}

#[test]
fn a_reload_of_a_fleet_rule_reports_a_reset_only_if_redis_starts_a_new_count() {
    let variants = [
        "per = { header = 'X-Key' }; rate = '20/day'; fallback = 'closed'",
        "per = { header = 'X-Other' }; rate = '20/day'; fallback = '5/day'; batch = 2",
        "per = { header = 'X-Key' }; rate = '100M/s'; burst = 20; fallback = 'open'",
        "per = { header = 'X-Key' }; quota = '20/day'; fallback = 'closed'",
        "per = { header = 'X-Key' }; rate = '20/s'; algorithm = 'fixed-window'; fallback = 'closed'",
        "per = { header = 'X-Key' }; rate = '20/day'; fallback = 'closed'; TIER; rate = '30/day'",
        "per = { header = 'X-Key' }; rate = '20/day'; fallback = 'closed'; TIER; quota = '30/day'",
        "per = 'source'; rate = '20/day'; fallback = 'closed'",
        "per = 'total'; rate = '20/day'; fallback = 'closed'",
    ];
    let mut runner = ScriptRunner::start(&[]);
    let pairs = variants.iter().flat_map(|old| variants.iter().map(move |new| [old, new]));
    for (number, pair) in pairs.enumerate() {
        let [old, new]: [Policy; 2] = pair.map(|keys| {
            let keys = keys.replace("TIER", "[[request.tier]]; name = 'pro'; keys = '10.0.0.1'");
            rule(&format!("r{number}"), &format!("scope = 'fleet'; {keys}")).parse().unwrap()
        });
        let changes = limiter(&old).changes(&new.requests, &Saved::default());
        let reset = changes.into_iter().find_map(|change| change.reset);
        runner.decide(&old, 1, "/", START);
        let remaining = runner.decide(&new, 1, "/", START).checks[0].balance.unwrap().remaining;
        let has_tier = new.requests.rules[0].tiers.len() > 1;
        let reported = match &reset {
            Some(Reset::Only { tiers, tier_changers }) => {
                *tier_changers || tiers.iter().any(|tier| tier.is_some() == has_tier)
            }
            Some(Reset::All | Reset::UnlessInRedis) => true,
            Some(Reset::ExceptMovedKeys) | None => false,
        };
        assert_eq!([19, 29].contains(&remaining), reported, "{pair:?}: {reset:?}");
    }
}
