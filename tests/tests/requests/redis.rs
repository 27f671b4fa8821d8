//! Several daemons on one real Redis.

use std::thread;

use limiter_tests::{
    daemon::{Instance, Running, wait_until},
    requests::{ENDPOINT, Redis},
};
use nix::sys::signal::Signal;

use crate::{CLIENT, rule};

/// With this, a slow machine is not mistaken for a dead Redis.
const LONG_TIMEOUT: &str = "--redis-timeout 60s";

fn fleet(name: &str, keys: &str) -> String {
    rule(name, &format!("scope = 'fleet'; fallback = 'closed'; {keys}"))
}

fn three_hosts(policy: &str) -> (Redis, [(Instance, Running); 3]) {
    let hosts = [(); 3].map(|()| Instance::new());
    let redis = Redis::start(&hosts[0].wire.host.namespace, "").unwrap();
    let hosts = hosts.map(|host| {
        let daemon = host.serve(policy, &format!("--redis {} {LONG_TIMEOUT}", redis.url()));
        (host, daemon)
    });
    (redis, hosts)
}

/// Sends `count` requests on three connections to each host at once, and returns how many pass.
fn together(hosts: &[(Instance, Running)], client: &str, count: usize) -> usize {
    thread::scope(|scope| {
        let senders = hosts.iter().flat_map(|(host, _)| [host; 3]);
        let senders = senders
            .map(|host| scope.spawn(move || host.connect(ENDPOINT).passes(client, "/", count)));
        Vec::from_iter(senders).into_iter().map(|sender| sender.join().unwrap()).sum()
    })
}

fn scripts_run(redis: &Redis) -> usize {
    let info: String =
        redis::cmd("INFO").arg("commandstats").query(&mut redis.connection()).unwrap();
    let calls = info.split("cmdstat_evalsha:calls=").nth(1).unwrap();
    calls.split(',').next().unwrap().parse().unwrap()
}

#[test]
fn a_key_has_one_exact_limit_across_hosts_and_a_refusal_charges_no_rule() {
    let policy = fleet("each", "per = 'source'; rate = '40/day'")
        + &fleet("all", "per = 'total'; quota = '100/month'")
        + &rule("host", "per = 'total'; rate = '110/day'");
    let (redis, hosts) = three_hosts(&policy);
    assert_eq!(together(&hosts, CLIENT, 60), 40);
    // A server that has restarted, or a replica that has taken over, does not know the script.
    redis::cmd("SCRIPT").arg("FLUSH").exec(&mut redis.connection()).unwrap();
    assert_eq!(["192.0.2.2", "192.0.2.3"].map(|client| together(&hosts, client, 60)), [40, 20]);
    let warned = hosts.iter().map(|(host, _)| host.requests()["quota_warnings"].as_u64().unwrap());
    assert_eq!(warned.sum::<u64>(), 1);
}

#[test]
fn batches_stay_within_their_stated_error_and_spare_redis_most_calls() {
    let (redis, hosts) = three_hosts(&fleet("r", "per = 'source'; rate = '1500/day'; batch = 50"));
    let passed = together(&hosts, CLIENT, 250);
    assert!((1500 - 3 * 50..=1502).contains(&passed), "{passed}");
    let (host, before) = (&hosts[0].0, scripts_run(&redis));
    assert_eq!(host.connect(ENDPOINT).passes("192.0.2.2", "/", 1000), 1000);
    assert!(scripts_run(&redis) - before < 250);
}

#[test]
fn when_redis_hangs_or_dies_each_rule_falls_back_until_it_returns() {
    let host = Instance::new();
    let mut redis = Redis::start(&host.wire.host.namespace, "").unwrap();
    let policy = String::from_iter(["open", "closed", "2/day"].map(|fallback| {
        let name = fallback.replace('/', "");
        let keys = format!("path = '/{name}'; per = 'source'; rate = '5/day'; scope = 'fleet'");
        rule(&name, &format!("{keys}; fallback = '{fallback}'"))
    }));
    let daemon = host.serve(&policy, &format!("--redis {} --redis-timeout 2s", Redis::NEAR));
    let mut proxy = host.connect(ENDPOINT);
    assert_eq!(proxy.passes(CLIENT, "/closed", 3), 3);

    redis.signal(Signal::SIGSTOP);
    assert_eq!(["/open", "/2day"].map(|path| proxy.passes(CLIENT, path, 20)), [20, 2]);
    let refusal = proxy.check(CLIENT, "/closed", &[]);
    assert_eq!((&refusal.problem()["status"], refusal.header("retry-after")), (&503.into(), "1"));
    daemon.await_log("no answer in 2s");
    assert!(host.limiter("status").success().contains("Redis is DOWN"));
    redis.signal(Signal::SIGCONT);
    wait_until("Redis is back", || host.requests()["redis_up"] == true);
    assert_eq!(proxy.passes(CLIENT, "/closed", 9), 2);

    drop(redis);
    wait_until("its death is noticed", || host.requests()["redis_up"] == false);
    let _redis = Redis::start(&host.wire.host.namespace, "").unwrap();
    wait_until("Redis is back", || host.requests()["redis_up"] == true);
    assert_eq!(proxy.passes("192.0.2.2", "/closed", 9), 5);
}

#[test]
fn a_password_comes_from_a_file_and_is_never_shown() {
    let host = Instance::new();
    let _redis = Redis::start(&host.wire.host.namespace, "requirepass 's3cret word'").unwrap();
    let policy = fleet("r", "per = 'source'; rate = '2/day'");
    let arguments =
        format!("--redis {} --redis-password-file password {LONG_TIMEOUT}", Redis::NEAR);
    for (password, status) in [("s3cret mistake", 503), ("\u{feff}s3cret word \r\n \r\n", 204)] {
        host.write("password", password);
        let daemon = host.serve(&policy, &arguments);
        assert_eq!(host.connect(ENDPOINT).check(CLIENT, "/", &[]).status, status);
        assert!(!daemon.stop(Signal::SIGINT).stderr.contains("s3cret"));
    }
    for url in ["redis://:s3cret@127.0.0.1:7379", "rediss://:s3cret@127.0.0.1:7379", "s3cret"] {
        let run = format!("run --policy policy.toml --requests {ENDPOINT} --redis {url}");
        let error = host.limiter(&run).failure();
        assert!(error.contains("--redis") && !error.contains("s3cret"), "{error}");
    }
}
