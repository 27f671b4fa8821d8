//! Compares what `status` and `drops` report with the traffic that was sent.

use limiter_lab::packet::{syn, udp};
use limiter_tests::daemon::{Instance, wait_until};
use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use serde_json::Value;

use crate::{DENY_ALL, TEN_PER_SOURCE};

#[test]
fn status_counts_each_packet_once() {
    let host = Instance::new();
    let blocklist = "[[deny]]\nname = \"blocked\"\nfrom = \"203.0.113.0/24\"\n";
    let _daemon = host.enforce(&[TEN_PER_SOURCE, blocklist].concat());
    assert_eq!(host.send(&udp().from("192.0.2.1"), 100), 10);
    assert_eq!(host.send(&udp().from("203.0.113.1"), 30), 0);
    assert_eq!(host.send(&syn().from("192.0.2.1"), 5), 5);

    let status = host.status();
    assert_eq!([status.rule("ten", "dropped"), status.rule("blocked", "dropped")], [90, 30]);
    assert_eq!([status.total("dropped"), status.total("malformed")], [120, 0]);
    // The peer's own stack sends a few packets too.
    assert!(status.total("passed") >= 15);
    assert_eq!(status.total("packets"), status.total("passed") + 120);

    let table = host.limiter("status").success();
    assert!(table.lines().any(|line| line.contains("ten") && line.contains("90")), "{table}");
}

#[test]
fn status_works_with_the_daemon_dead() {
    let host = Instance::new();
    host.enforce(TEN_PER_SOURCE).stop(SIGKILL);
    host.send(&udp(), 100);
    assert_eq!(host.status().rule("ten", "dropped"), 90);
}

#[test]
fn reports_say_so_when_nothing_is_attached() {
    let host = Instance::new();
    for command in ["status", "status --json", "drops"] {
        let complaint = host.limiter(command).failure();
        assert!(complaint.contains("limiter run"), "{complaint}");
    }
}

#[test]
fn shadow_counts_what_a_limit_would_drop_and_drops_nothing() {
    let host = Instance::new();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, "--shadow");
    assert_eq!(host.send(&udp(), 100), 100);
    let status = host.status();
    assert_eq!([status.rule("ten", "would_drop"), status.total("dropped")], [90, 0]);
}

#[test]
fn shadow_disarms_deny_rules_too() {
    let host = Instance::new();
    let _daemon = host.enforce_with(DENY_ALL, "--shadow");
    assert_eq!(host.send(&udp(), 100), 100);
    let status = host.status();
    assert!(status.rule("everything", "would_drop") >= 100);
    assert_eq!(status.total("dropped"), 0);
}

#[test]
fn drops_streams_the_rule_that_is_dropping() {
    let host = Instance::new();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    let (table, json) = (host.spawn("drops"), host.spawn("drops --json"));
    wait_until("both streams name the rule", || {
        host.send(&udp(), 100);
        table.stdout().contains("ten") && json.stdout().contains("\"ten\"")
    });
    for line in json.stop(SIGTERM).stdout.lines() {
        assert!(serde_json::from_str::<Value>(line).unwrap().is_object(), "{line}");
    }
}
