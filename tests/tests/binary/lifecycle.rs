//! Stopping, dying, coming back and detaching.

use std::{fs::File, net::TcpListener};

use limiter_host::api::{Caller, Change, Client, Request};
use limiter_lab::packet::udp;
use limiter_tests::{
    daemon::{Hook, Instance, PATIENCE, program_id, wait_until},
    requests::ENDPOINT,
    scraper::{ADDRESS, METRICS},
};
use nix::sys::signal::Signal::{SIGINT, SIGKILL, SIGTERM};

use crate::{DENY_ALL, TEN_PER_SOURCE};

#[test]
fn sigint_detaches_and_cleans_up() {
    let host = Instance::new();
    host.enforce(TEN_PER_SOURCE).stop(SIGINT).success();
    assert_gone(&host);
}

#[test]
fn limits_hold_after_sigterm() {
    let host = Instance::new();
    host.enforce(TEN_PER_SOURCE).stop(SIGTERM).success();
    assert_eq!(Hook::of(&host.wire.host), Hook::Native);
    assert_eq!(host.send(&udp(), 100), 10);
}

#[test]
fn the_next_run_adopts_buckets_and_counters() {
    for signal in [SIGTERM, SIGKILL] {
        let host = Instance::new();
        let daemon = host.enforce(TEN_PER_SOURCE);
        assert_eq!(host.send(&udp().from("192.0.2.1"), 100), 10);
        daemon.stop(signal);
        assert_eq!(host.send(&udp().from("192.0.2.2"), 7), 7);

        let daemon = host.enforce(TEN_PER_SOURCE);
        assert_eq!(host.send(&udp().from("192.0.2.1"), 100), 0, "after {signal}");
        assert_eq!(host.send(&udp().from("192.0.2.2"), 100), 3, "after {signal}");
        let status = host.status();
        assert_eq!([status.rule("ten", "matched"), status.rule("ten", "dropped")], [307, 287]);

        daemon.stop(SIGINT).success();
        assert_gone(&host);
    }
}

#[test]
fn the_next_run_enforces_its_own_policy() {
    let host = Instance::new();
    host.enforce(DENY_ALL).stop(SIGTERM).success();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    assert_eq!(host.send(&udp(), 100), 10);
}

#[test]
fn the_next_run_lets_go_of_interfaces_it_is_not_given() {
    let host = Instance::new();
    let second = host.add_wire();
    host.enforce_with(TEN_PER_SOURCE, "--interface host1").stop(SIGTERM).success();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    wait_until("host1 is free", || Hook::of(&second.host) == Hook::Empty);
    assert_eq!(Hook::of(&host.wire.host), Hook::Native);
}

#[test]
fn a_failed_restart_leaves_the_old_policy_in_force() {
    let host = Instance::new();
    host.enforce(TEN_PER_SOURCE).stop(SIGTERM).success();
    host.wire.host.namespace.ip("link add bridge0 type bridge").unwrap();
    let program = program_id(&host.wire.host);

    host.spawn_daemon(DENY_ALL, "--interface bridge0").wait().failure();
    assert_eq!(program_id(&host.wire.host), program);
    assert_eq!(host.send(&udp(), 100), 10);
}

#[test]
fn a_second_daemon_leaves_the_first_alone() {
    let host = Instance::new();
    let mut first = host.enforce(TEN_PER_SOURCE);
    host.spawn_daemon(DENY_ALL, "").wait().failure();
    assert!(first.is_alive());
    assert_eq!(host.send(&udp(), 100), 10);
    assert_eq!(host.status().rule("ten", "dropped"), 90);
}

#[test]
fn detach_ends_a_running_daemon() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    assert!(host.limiter("detach").success().contains("host0"));
    daemon.wait().success();
    assert_gone(&host);
}

#[test]
fn detach_is_answered_only_once_everything_is_released() {
    let host = Instance::new();
    let detach =
        Request::Change { change: Change::Detach, caller: Caller::named("test"), pin_dir: None };
    for _ in 0..3 {
        let daemon = host.serve(TEN_PER_SOURCE, &format!("--interface host0 {METRICS}"));
        let state = File::open(host.directory().join("state")).unwrap();
        let client = Client::connect(&host.socket()).unwrap().unwrap();
        client.ask::<serde_json::Value>(&detach, PATIENCE).unwrap();

        assert!(!host.socket().exists());
        state.try_lock().unwrap();
        state.unlock().unwrap();
        for address in [ADDRESS, ENDPOINT] {
            host.wire.host.namespace.run(|| TcpListener::bind(address)).unwrap();
        }
        daemon.wait().success();
    }
}

#[test]
fn detach_needs_no_daemon() {
    let host = Instance::new();
    host.enforce(TEN_PER_SOURCE).stop(SIGTERM).success();
    assert!(host.limiter("detach --json").json().to_string().contains("host0"));
    assert_gone(&host);
}

#[track_caller]
fn assert_gone(host: &Instance) {
    assert_eq!(Hook::of(&host.wire.host), Hook::Empty);
    assert_eq!(host.send(&udp(), 100), 100);
    assert_eq!(host.pinned(), [""; 0]);
    assert!(!host.socket().exists());
}
