//! Request rules that are pushed to a fleet, on a host that guards no interface.

use std::net::Ipv4Addr;

use limiter_lab::etcd::Cluster;
use limiter_tests::{
    daemon::{Instance, wait_until},
    requests::ENDPOINT,
};

use crate::{CLIENT, rule};

#[test]
fn pushes_trials_in_shadow_and_switches_all_reach_request_rules() {
    let host = Instance::new();
    let cluster = Cluster::start(&host.wire.host.namespace, Ipv4Addr::LOCALHOST, 1).unwrap();
    let fleet = format!("--fleet {}", cluster.urls());
    let to_fleet = |command: &str| host.limiter(&format!("{command} {fleet}")).success();
    let daemon = host.spawn(&format!("run --requests {ENDPOINT} --name web {fleet}")).serving();
    let rules = || host.requests()["rules"].as_array().unwrap().clone();

    let keys = "per = { header = 'X-Key' }; rate = '2/day'; \
                [[request.tier]]; name = 'pro'; keys = { file = 'keys' }; rate = '5/day'";
    host.write("api.toml", format!("proxies = {{ file = 'proxies' }}\n{}", rule("api", keys)));
    host.write("proxies", "10.0.0.1\n");
    host.write("keys", "gold\n");
    to_fleet("fleet push api.toml");
    wait_until("the push arrives", || rules().len() == 1);
    let mut proxy = host.connect(ENDPOINT);
    assert_eq!(proxy.passes(CLIENT, "/", 9), 2);
    let tier = proxy.check(CLIENT, "/", &["X-Key: gold"]);
    assert_eq!(tier.header("ratelimit-policy"), "\"api/pro\";q=5;w=86400");

    host.write("keys", "silver\n");
    to_fleet("fleet push api.toml --shadow");
    wait_until("the trial arrives", || rules().len() == 2);
    assert_eq!(rules()[1]["mode"], "shadow");
    assert_eq!(proxy.passes(&format!("{CLIENT}, 10.0.0.1"), "/", 1), 0);

    for (command, passing) in [("disable api", 1), ("enable api", 0), ("disable", 1), ("enable", 0)]
    {
        to_fleet(command);
        wait_until(command, || proxy.passes(CLIENT, "/", 1) == passing);
    }
    assert!(!daemon.stderr().contains("ERROR"), "{}", daemon.stderr());
}
