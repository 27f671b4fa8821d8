//! Tests `fleet push`, `status`, `history` and `rollback`.

use std::{collections::BTreeSet, fmt::Write, net::Ipv4Addr};

use limiter_fleet::{
    keys,
    policy::{Audience, Head, LimitsWatcher, Push},
};
use limiter_policy::Bundle;
use limiter_tests::daemon::wait_until;
use nix::sys::signal::Signal;

use crate::{deny, site::Site};

#[test]
fn a_version_goes_to_a_cohort_then_to_a_percentage_then_to_all_and_comes_back() {
    let site = Site::new();
    let hosts = ["a --cohort canary", "b", "c"].map(|words| site.host(words));
    let closed = || hosts.each_ref().map(|host| host.closed());
    assert_eq!(site.push(&deny(1), ""), "Pushed edge.toml as version 1 to all hosts\n");
    assert_eq!(closed(), [[1]; 3]);

    site.push(&deny(2), "--cohort canary");
    assert_eq!(closed(), [[2], [1], [1]]);
    let status = site.operate("fleet status").success();
    assert!(status.contains("Version 2 (edge.toml) is out to canary"), "{status}");
    site.push(&deny(3), "--percent 50");
    let mut ports = closed();
    ports.sort();
    assert_eq!(ports, [[1], [3], [3]]);
    site.push(&deny(3), "--reason proven");
    assert_eq!(closed(), [[3]; 3]);

    assert_eq!(site.operate("fleet rollback --wait 50s").success(), "Rolled back to version 1\n");
    assert_eq!(closed(), [[1]; 3]);
    assert!(site.operate("fleet rollback").failure().contains("no version from before version 1"));
    site.operate("fleet rollback --to 2 --wait 50s").success();
    assert_eq!(closed(), [[2]; 3]);
    assert_eq!(site.history("action"), ["push", "push", "push", "push", "rollback", "rollback"]);
    assert_eq!(site.history("reason")[3], "proven");
}

#[test]
fn a_push_in_shadow_counts_its_changes_and_keeps_the_fleet_protected() {
    let site = Site::new();
    let host = site.host("a");
    site.push(&(deny(1) + &deny(2)), "");
    site.push(&(deny(2).replace("= 2", "= 3") + &deny(4)), "--shadow");
    assert_eq!(host.closed(), [1, 2]);
    let status = host.status();
    assert_eq!(["port-2 (shadow)", "port-4"].map(|rule| status.rule(rule, "would_drop")), [1, 1]);

    site.operate("fleet rollback --wait 50s").success();
    assert!(!host.limiter("status").success().contains("port-4"));
}

#[test]
fn a_scheduled_push_waits_for_its_time_and_then_needs_no_store() {
    let mut site = Site::new();
    let host = site.host("a");
    site.push(&deny(1), "");
    site.try_push(&deny(2), "--at 1h").success();
    assert_eq!(site.status()["scheduled"]["version"], 2);
    // The ban shows that the host has read the store since.
    site.operate("ban 192.0.2.1").success();
    wait_until("the ban holds", || !host.admits("192.0.2.1"));
    assert_eq!(host.closed(), [1]);
    assert!(site.operate("fleet rollback").success().contains("cancelled version 2"));
    assert!(site.status()["scheduled"].is_null());

    site.try_push(&deny(3), "--at 1s").success();
    host.await_closed(&[3]);
    wait_until("the store agrees", || site.status()["stable"]["version"] == 3);

    site.try_push(&deny(4), "--at 4s").success();
    // On a busy machine it may be due by the time that the host hears of it.
    wait_until("the host has fetched it", || {
        host.daemon().stderr().contains("ready for the fleet's version 4") || host.closed() == [4]
    });
    site.store.kill(0);
    host.await_closed(&[4]);
}

#[test]
fn lists_larger_than_one_value_arrive_whole_and_allocators_need_not_fetch_them() {
    let site = Site::new();
    let host = site.host("a");
    // The remarks do not compress, so few entries make a list that no one value can hold.
    let (mut rng, mut list) = (fastrand::Rng::with_seed(1), String::new());
    let address = |number: u32| Ipv4Addr::from(0x6440_0000 + 2 * number).to_string();
    for number in 0..20_000 {
        let remark = String::from_iter((0..140).map(|_| rng.alphanumeric()));
        writeln!(list, "{} # {remark}", address(number)).unwrap();
    }
    site.operator.write("drop.netset", list);
    let policy = "[[deny]]\nname = 'listed'\nfrom = { file = 'drop.netset' }\n\
                  [[limit]]\nname = 'dns'\nport = 53\nexcept-from = { file = 'drop.netset' }\n\
                  per = 'total'\nrate = '5/s'";
    site.push(policy, "");
    let admitted = [0, 10_000, 19_999, 20_000].map(|number| host.admits(&address(number)));
    assert_eq!(admitted, [false, false, false, true]);
    let chunks = site.keys(&format!("{}data/", keys::POLICY)).len() - 1;
    assert!(chunks >= 4, "{chunks} chunks would fit into etcd's 1.5 MiB");

    site.push(&deny(1), "--cohort a");
    let watch = async |etcd| Ok(LimitsWatcher::watch(&etcd).next().await);
    let live = site.store.session(&site.store.access(None), watch).unwrap();
    assert_eq!(
        Vec::from_iter(live.iter().map(|it| (it.number, it.policy.rules.len()))),
        [(1, 1), (2, 0)]
    );
}

#[test]
fn of_pushes_made_at_once_each_is_recorded_or_refused_and_few_versions_are_kept() {
    let site = Site::new();
    let host = site.host("a");
    (1..=4).for_each(|port| site.operator.write(&format!("{port}.toml"), deny(port)));
    let race = |arguments: &str| {
        let pushes = [1, 2, 3, 4]
            .map(|port| site.spawn(&format!("fleet push {port}.toml --json {arguments}")));
        let mut won = Vec::new();
        for (port, outcome) in (1..).zip(pushes.map(|push| push.wait())) {
            match outcome.status.success() {
                true => won.push((outcome.json()["policy_version"].as_u64().unwrap(), port)),
                false => assert!(outcome.failure().contains("look at `limiter fleet history`")),
            }
        }
        won
    };
    let mut won = race("--after 0");
    assert_eq!(won.len(), 1);
    while won.len() < 13 {
        won.extend(race(""));
    }
    won.sort();
    assert!(won.iter().map(|(version, _)| *version).eq(1..=won.len() as u64), "{won:?}");
    let told = won
        .iter()
        .map(|(version, port)| format!("Pushed {port}.toml as version {version} to all hosts"));
    assert_eq!(site.history("what"), Vec::from_iter(told));
    site.await_host(&host, "has the last", |status| status["version"] == won.len());
    assert_eq!(host.closed(), [won.last().unwrap().1]);

    let data = site.keys(&format!("{}data/", keys::POLICY));
    assert_eq!(BTreeSet::from_iter(data.iter().map(|key| key.split('/').next())).len(), 10);
    assert!(site.operate("fleet rollback --to 1").failure().contains("has no version 1"));
}

#[test]
fn a_push_that_has_been_overtaken_changes_nothing_and_leaves_nothing() {
    let site = Site::new();
    let overtake = async |etcd| {
        let mut results = Vec::new();
        for (head, port) in [(Head::read(&etcd).await?, 1), (Head::read(&etcd).await?, 2)] {
            let bundle =
                Bundle { file_name: format!("{port}.toml"), text: deny(port), ..Bundle::default() };
            let push = Push {
                audience: Audience::All,
                shadow: false,
                due: None,
                force: false,
                reason: None,
            };
            results.push(head.push(&etcd, bundle.parse()?, bundle, push).await.is_ok());
        }
        Ok(results)
    };
    assert_eq!(site.store.session(&site.store.access(None), overtake).unwrap(), [true, false]);
    assert_eq!(site.status()["stable"]["file"], "1.toml");
    assert_eq!(site.keys(&format!("{}data/", keys::POLICY)).len(), 2);
}

#[test]
fn a_host_that_cannot_load_a_version_keeps_the_last_and_says_why() {
    let site = Site::new();
    let [mut a, b] = ["a", "b"].map(|name| site.host(name));
    site.push(&deny(1), "");
    assert!(site.try_push("[[deny]]\nname = 'd'\nprot = 1", "").failure().contains("edge.toml:3"));

    let gateway = a.wire.peer.ipv4;
    let harmful = format!("[[deny]]\nname = 'oops'\nfrom = '{gateway}'\n{}", deny(2));
    let push = site.try_push(&harmful, "--wait 50s");
    assert_eq!(push.status.code(), Some(1));
    assert!(push.stderr.contains("a kept the last good version"), "{}", push.stderr);
    assert_eq!([a.closed(), b.closed()], [[1], [2]]);
    let status = site.operate("fleet status").success();
    let why = format!("a:   edge.toml:1: the deny \"oops\" cuts off the gateway {gateway}");
    assert!(status.contains("CANNOT LOAD version 2") && status.contains(&why), "{status}");
    a.reboot();
    assert_eq!(a.closed(), [1]);

    site.push(&harmful, "--force");
    assert_eq!(a.closed(), [2]);
    assert_eq!(site.status()["hosts"][0]["problems"], serde_json::json!([]));
}

#[test]
fn a_local_policy_serves_until_a_push_and_a_local_reload_until_the_next() {
    let site = Site::new();
    let machine = site.network.machine();
    machine.write("own.toml", deny(1));
    machine.write("other.toml", deny(3));
    let mut host = site.host_on(machine, "a --policy own.toml");
    assert_eq!(host.closed(), [1]);
    site.push(&deny(2), "--cohort a");
    assert_eq!(host.closed(), [2]);
    site.operate("fleet rollback --wait 50s").success();
    assert_eq!(host.closed(), [1]);

    site.push(&deny(2), "");
    host.limiter("reload --policy other.toml").success();
    site.await_host(&host, "is overridden", |status| status["state"] == "overridden");
    site.push(&deny(4), "--cohort elsewhere");
    assert_eq!(host.closed(), [3]);
    host.limiter("reload").success();
    assert_eq!(host.closed(), [2]);
    host.limiter("reload --policy other.toml").success();
    host.stop(Signal::SIGTERM);
    host.start();
    assert_eq!(host.closed(), [2]);
}
