//! Changing the policy under a running daemon.

use limiter_lab::{Flood, packet::udp};
use limiter_tests::{
    daemon::{Instance, program_id, wait_until},
    scene::rules::{allow, deny, limit},
};
use nix::sys::signal::Signal::{SIGHUP, SIGINT};

use crate::TEN_PER_SOURCE;

fn ten(keys: &str) -> String {
    limit("ten", &format!("protocol = 'udp'; {keys}"))
}

#[test]
fn promise_4_reloads_under_a_flood_mint_no_credit() {
    let host = Instance::new();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    assert_eq!(host.send(&udp(), 10), 10);
    let (sent, passed) = host.under_flood(Flood::of(&udp()), || {
        for round in 0..8 {
            // The rule's rate changes, and so does its place among the others.
            let others: String = (0..round * 20)
                .map(|port| deny(&format!("port-{port}"), &format!("port = {}", 1000 + port)))
                .collect();
            host.reload(
                &(others
                    + &ten(&format!("per = 'source'; rate = '{}/h'; burst = 10", 1 + round % 3))),
                "",
            )
            .success();
        }
    });
    assert_eq!(passed, 0);
    let status = host.status();
    assert_eq!([status.rule("ten", "matched"), status.rule("ten", "dropped")], [sent + 10, sent]);
}

#[test]
fn promise_7_each_packet_sees_one_whole_policy() {
    // Both drop the flood, and any mixture of their tables would allow it.
    let first = allow("other", "port = 10") + &deny("flood", "port = 9");
    let second = deny("all-udp", "protocol = 'udp'")
        + &limit("unreached", "port = 10; per = 'total'; rate = '1/s'");
    let host = Instance::new();
    let _daemon = host.enforce(&first);
    let (sent, passed) = host.under_flood(Flood::of(&udp()), || {
        for policy in [&second, &first].repeat(5) {
            host.reload(policy, "").success();
        }
    });
    assert_eq!([passed, host.status().total("dropped")], [0, sent]);
}

#[test]
fn promise_7_an_invalid_policy_changes_nothing() {
    let host = Instance::new();
    let mut daemon = host.enforce(TEN_PER_SOURCE);
    let program = program_id(&host.wire.host);
    assert!(
        host.reload(&ten("per = 'source'; rate = '5mbps'"), "").failure().contains("policy.toml:5")
    );
    assert!(host.reload("", "").failure().contains("version = 1"));
    daemon.signal(SIGHUP);
    wait_until("SIGHUP fails too", || daemon.stderr().matches("the reload failed").count() == 3);
    assert_eq!(program_id(&host.wire.host), program);
    assert_eq!(host.send(&udp(), 100), 10);
}

#[test]
fn sighup_reloads() {
    let host = Instance::new();
    let mut daemon = host.enforce(TEN_PER_SOURCE);
    assert_eq!(host.send(&udp(), 100), 10);
    host.write("policy.toml", ten("per = 'source'; rate = '1/h'; burst = 15"));
    daemon.signal(SIGHUP);
    daemon.await_log("by SIGHUP");
    assert_eq!(host.send(&udp(), 100), 5);
}

#[test]
fn a_dry_run_shows_the_difference_and_changes_nothing() {
    let host = Instance::new();
    host.write("list", "192.0.2.1");
    let listed = deny("listed", "from = { file = 'list' }");
    let _daemon = host.enforce(
        &[TEN_PER_SOURCE, &listed, &deny("old", "port = 1"), &deny("same", "port = 2")].concat(),
    );
    host.write("list", "192.0.2.2");
    let next = [
        &ten("per = 'prefix'; rate = '1/h'; burst = 20"),
        &listed,
        &deny("new", "port = 3"),
        &deny("same", "port = 2"),
    ]
    .map(String::as_str)
    .concat();

    let shown = host.reload(&next, "--dry-run").success();
    for words in [
        "~ ten",
        "its buckets start full",
        "~ listed\n    its addresses have changed",
        "+ new",
        "- old",
        "1 added, 2 changed, 1 removed, 1 unchanged",
    ] {
        assert!(shown.contains(words), "no {words:?} in:\n{shown}");
    }
    assert_eq!([host.send(&udp(), 100), host.status().total("policy_version")], [10, 1]);

    let reloaded = host.reload(&next, "--json").json();
    assert_eq!([&reloaded["applied"], &reloaded["changes"][0]["buckets_start_full"]], [true, true]);
    assert_eq!(host.send(&udp(), 100), 20);
}

#[test]
fn previous_undoes_the_last_change_with_its_lists_even_after_a_restart() {
    let host = Instance::new();
    let listed = deny("listed", "from = { file = 'list' }");
    let passing = || ["192.0.2.1", "192.0.2.2"].map(|source| host.send(&udp().from(source), 1));
    host.write("list", "192.0.2.1");
    let daemon = host.enforce(&listed);
    assert!(host.limiter("reload --previous").failure().contains("no previous policy"));
    host.write("list", "192.0.2.2");
    host.limiter("reload").success();
    assert_eq!(passing(), [1, 0]);

    daemon.stop(SIGINT).success();
    let _daemon = host.enforce(&listed);
    host.limiter("reload --previous").success();
    assert_eq!(passing(), [0, 1]);
    host.limiter("reload --previous").success();
    assert_eq!(passing(), [1, 0]);
}

#[test]
fn the_log_says_when_a_rule_starts_and_stops_dropping_and_little_else() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    let before = daemon.stderr().lines().count();
    host.send(&udp(), 50_000);
    daemon.await_log("rule \"ten\" started dropping");
    daemon.await_log("rule \"ten\" stopped dropping: 49,990 packets");
    assert_eq!(daemon.stderr().lines().count(), before + 2);
}
