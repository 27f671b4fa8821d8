//! Upgrades a fleet from the released binary, while both versions share one etcd.

use std::{net::UdpSocket, path::Path};

use limiter_lab::{
    Flood, Wire,
    fleet::{Fleet, Host, Traffic},
    packet::udp,
};
use limiter_tests::{
    daemon::{binary, wait_until},
    versions::released_limiter,
};
use nix::sys::signal::Signal;

use crate::scene::{FALLBACK, RATE, Scene, policy};

/// A lease of this length cannot run out during the test, so one that is gone has been lost.
const LONG_LEASE: &str = "--lease 10min";

#[test]
fn a_fleet_upgrades_host_by_host() {
    let (released, current) = (released_limiter(), binary());
    let fleet = Fleet::start(&released, 1).unwrap();
    let mut scene = Scene { traffic: Traffic::start(), fleet, bounded: true };
    scene.fleet.push(&policy(&format!("{FALLBACK}/s")), "").unwrap();
    scene.fleet.add_allocator(LONG_LEASE).unwrap();
    scene.grow(2);
    scene.operate("fleet weight edge0 3");
    scene.await_rates(&[900, 300]);

    // With no allocator to grant another, the host can only have kept its lease.
    stop_allocator(&mut scene);
    upgrade_keeping_lease(&mut scene.fleet.hosts[0], &current);
    // The allocator's last round may have moved the shares, so the leases say what must pass.
    let shares = scene.fleet.hosts.iter().map(|host| host.lease().unwrap().share.unwrap() as u32);
    scene.await_rates(&Vec::from_iter(shares));

    // Each version's allocator takes over the other's ledger, and serves hosts of both versions.
    for (port, version) in [(1, &released), (2, &current), (3, &released)] {
        scene.fleet.binary = version.clone();
        scene.fleet.add_allocator(LONG_LEASE).unwrap();
        scene.move_flood_to(usize::from(port % 2));
        commands_reach_every_host(&scene, port);
        stop_allocator(&mut scene);
    }

    upgrade_keeping_lease(&mut scene.fleet.hosts[1], &current);
    scene.fleet.binary = current;
    scene.fleet.add_allocator(LONG_LEASE).unwrap();
    scene.traffic.offer(&[RATE; 2]);
    scene.await_rates(&[900, 300]);
    let history = scene.operate("fleet history");
    assert_eq!(history.matches("Pushed").count(), 4, "{history}");
}

/// Has the allocator step down, so that the next one need not wait for it.
fn stop_allocator(scene: &mut Scene) {
    let mut allocator = scene.fleet.allocators.pop().unwrap();
    allocator.process.signal(Signal::SIGTERM).unwrap();
    assert!(allocator.process.wait().unwrap().success());
}

fn upgrade_keeping_lease(host: &mut Host, binary: &Path) {
    // The daemon is killed first, so that it cannot change the lease after this reading.
    host.daemon = None;
    let before = host.lease().unwrap();
    host.upgrade(binary).unwrap();
    let after = host.lease().unwrap();
    assert_eq!(
        (after.state, after.share, after.burst, after.fallback),
        (before.state, before.share, before.burst, before.fallback)
    );
    assert!((300.0..=before.expires_in).contains(&after.expires_in), "{before:?} became {after:?}");
}

/// Pushes a policy that closes `port`, bans an address, and lifts the ban of the call before.
fn commands_reach_every_host(scene: &Scene, port: u16) {
    let deny = format!("[[deny]]\nname = 'closed'\nprotocol = 'udp'\nport = {port}\n");
    scene.fleet.push(&(policy(&format!("{FALLBACK}/s")) + &deny), "--wait 50s").unwrap();
    let [banned, unbanned] = [port, port - 1].map(|number| format!("192.0.2.{number}"));
    scene.operate(&format!("ban {banned} --for 1h"));
    scene.operate(&format!("unban {unbanned}"));
    for host in &scene.fleet.hosts {
        wait_until("the bans have changed", || {
            !admits(host, &banned, 9) && admits(host, &unbanned, 9)
        });
        assert_eq!([port, port + 1].map(|port| admits(host, &unbanned, port)), [false, true]);
    }
}

/// Uses a socket, since a packet for no socket would be counted against the budget's bound.
fn admits(host: &Host, source: &str, port: u16) -> bool {
    let Wire { host, peer } = &host.wire;
    let socket = host.namespace.run(|| UdpSocket::bind((host.ipv4, port))).unwrap();
    socket.set_nonblocking(true).unwrap();
    Flood::of(&udp().from(source).to(host.ipv4).port(port)).send(peer, 1).unwrap();
    socket.recv(&mut [0]).is_ok()
}
