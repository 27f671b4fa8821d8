//! Tests attaching to several interfaces and queues, in native and generic mode.

use std::{fs, thread};

use limiter_lab::{Flood, WireOptions, cpus, packet::udp};
use limiter_tests::daemon::{Hook, Instance};
use nix::sys::signal::Signal;

use crate::TEN_PER_SOURCE;

#[test]
fn several_interfaces_share_their_buckets() {
    let host = Instance::new();
    let second = host.add_wire();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, "--interface host1");
    assert_eq!([Hook::of(&host.wire.host), Hook::of(&second.host)], [Hook::Native; 2]);

    let flood = Flood::of(&udp().from("192.0.2.1"));
    assert_eq!(host.send_on(&host.wire, &flood, 6), 6);
    assert_eq!(host.send_on(&second, &flood, 100), 4);
    assert_eq!(host.send_on(&host.wire, &flood, 100), 0);
    assert_eq!(host.status().rule("ten", "dropped"), 196);
}

#[test]
fn interfaces_that_swap_names_both_stay_guarded() {
    let host = Instance::new();
    let second = host.add_wire();
    let daemon = host.enforce_with(TEN_PER_SOURCE, "--interface host1");
    daemon.stop(Signal::SIGKILL);
    for (old, new) in [("host0", "spare"), ("host1", "host0"), ("spare", "host1")] {
        host.wire.host.namespace.ip(&format!("link set {old} down")).unwrap();
        host.wire.host.namespace.ip(&format!("link set {old} name {new} up")).unwrap();
    }
    host.enforce_with(TEN_PER_SOURCE, "--interface host1").stop(Signal::SIGKILL);

    let pins = fs::read_dir(host.pin_dir().join("links")).unwrap();
    assert_eq!(pins.count(), 2);
    assert_eq!([Hook::of(&host.wire.host), Hook::of(&second.host)], [Hook::Native; 2]);
}

#[test]
fn every_queue_and_cpu_uses_the_same_bucket() {
    let cpus = cpus().unwrap();
    let host = Instance::with(WireOptions { queues: cpus.len(), ..WireOptions::default() });
    let _daemon = host.enforce(TEN_PER_SOURCE);

    let peer = &host.wire.peer;
    thread::scope(|scope| {
        for (port, &cpu) in (1000..).zip(&cpus) {
            let flood = Flood::of(&udp().from("192.0.2.1").port(port)).on_cpu(cpu);
            scope.spawn(move || flood.send(peer, 20_000).unwrap());
        }
    });
    assert_eq!(host.delivered(), 10);
    assert_eq!(host.status().rule("ten", "dropped"), 20_000 * cpus.len() as u64 - 10);
}

#[test]
fn jumbo_frames_are_charged_in_full_in_native_mode() {
    let host = Instance::with(WireOptions { mtu: 9000, ..WireOptions::default() });
    let _daemon = host.enforce(
        r#"
        [[limit]]
        name = "bytes"
        protocol = "udp"
        per = "source"
        rate = "1B/s"
        burst = "95kB"
        "#,
    );
    assert_eq!(Hook::of(&host.wire.host), Hook::Native);
    assert_eq!(host.send(&udp().length(9014), 50), 10);
}

#[test]
fn one_interface_that_refuses_leaves_all_unattached() {
    let host = Instance::new();
    let (second, taken) = (host.add_wire(), host.add_wire());
    let occupant = Instance::on(taken);
    let _occupant = occupant.enforce(TEN_PER_SOURCE);

    let daemon = host.spawn_daemon(TEN_PER_SOURCE, "--interface host1 --interface host2");
    let complaint = daemon.wait().failure();
    assert!(complaint.contains("host2"), "{complaint}");
    assert_eq!([Hook::of(&host.wire.host), Hook::of(&second.host)], [Hook::Empty; 2]);
    assert_eq!(host.send(&udp(), 100), 100);
}

#[test]
fn status_shows_native_mode_by_default() {
    let host = Instance::new();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    assert_eq!(Hook::of(&host.wire.host), Hook::Native);
    assert_status_shows(&host, "native", "generic");
}

#[test]
fn generic_mode_works_on_request_and_status_shows_it() {
    let host = Instance::new();
    let _daemon = host.enforce_with(TEN_PER_SOURCE, "--xdp-mode generic");
    assert_eq!(Hook::of(&host.wire.host), Hook::Generic);
    assert_status_shows(&host, "generic", "native");
    assert_eq!(host.send(&udp(), 100), 10);
}

#[track_caller]
fn assert_status_shows(host: &Instance, mode: &str, other: &str) {
    for command in ["status", "status --json"] {
        let status = host.limiter(command).success();
        assert!(status.contains("host0") && status.contains(mode), "{status}");
        assert!(!status.contains(other), "{status}");
    }
}
