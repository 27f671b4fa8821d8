//! Promises 2 and 3: a packet is charged to all of its limits or to none, and a sender has one
//! identity.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use limiter_lab::packet::{AUTHENTICATION, HOP_BY_HOP, ROUTING, udp};
use limiter_tests::{
    on_both,
    scene::{
        Backend, cpus,
        rules::{allow, deny, limit},
    },
};

use crate::traffic::{v4, v6};

on_both!(
    racing_to_make_an_entry_charges_once,
    all_or_nothing_a_noisy_source_drains_neither_prefix_nor_port,
    all_or_nothing_a_port_over_its_limit_costs_its_sources_nothing,
    all_or_nothing_a_lost_race_is_counted,
    allowed_and_denied_packets_are_charged_nothing,
    no_second_identity_by_cpu_tag_or_header_layout,
    no_second_identity_within_a_prefix,
);

fn three_limits(source: u64, prefix: u64, port: u64) -> String {
    let rule = |(per, burst)| limit(per, &format!("per = '{per}'; rate = '{burst}/s'"));
    [("source", source), ("prefix", prefix), ("port", port)].map(rule).concat()
}

fn all_or_nothing_a_noisy_source_drains_neither_prefix_nor_port(backend: Backend) {
    let scene = backend.scene(&three_limits(100, 150, 220));
    assert_eq!(scene.send(&v4(), 1) + scene.flood(&v4(), 10_000), 100);
    assert_eq!(scene.drain(&udp().from("192.0.2.2")), 50, "what the prefix has left");
    assert_eq!(scene.drain(&udp().from("198.51.100.1")), 70, "what the port has left");
}

fn all_or_nothing_a_port_over_its_limit_costs_its_sources_nothing(backend: Backend) {
    let scene = backend.scene(&three_limits(100, 150, 80));
    assert_eq!(scene.drain(&udp().from("198.51.100.1").port(1)), 80);
    assert_eq!(scene.flood(&v4().port(1), 10_000), 0);
    assert_eq!(scene.drain(&v4().port(2)), 80);
    assert_eq!(scene.drain(&v4().port(3)), 20);
}

fn all_or_nothing_a_lost_race_is_counted(backend: Backend) {
    const BURST: u64 = 20_000;
    let scene = backend.scene(&three_limits(BURST, 1_000_000, 50));
    let ports = |cpu| (1..=300).map(move |port| v4().port(port).source_port(cpu));
    assert_eq!(scene.send_each(ports(0)), 300);
    let flood = |cpu| ports(cpu as u16).map(|packet| scene.send(&packet, 60)).sum();
    let passed = 300 + scene.on_every_cpu(flood);
    assert_eq!(passed, 300 * 50);

    let raced = scene.tally().raced;
    let left: u64 = (1000..1200).map(|port| scene.drain(&v4().port(port))).sum();
    assert_eq!(passed + raced + left, BURST);
    assert!(raced <= 300 * (cpus() - 1), "{raced} races");
}

fn allowed_and_denied_packets_are_charged_nothing(backend: Backend) {
    let policy = limit("all", "per = 'total'; rate = '10/s'")
        + &deny("low", "port = '1-2'")
        + &allow("one", "port = 1");
    let scene = backend.scene(&policy);
    assert_eq!(scene.flood(&v4().port(1), 100), 100 * cpus());
    assert_eq!(scene.flood(&v4().port(2), 100), 0);
    assert_eq!(scene.drain(&v4().port(3)), 10);
}

fn no_second_identity_by_cpu_tag_or_header_layout(backend: Backend) {
    let scene = backend.scene(&limit("client", "port = 9; per = 'source'; rate = '500/s'"));
    for packet in [v4, v6] {
        let variants = [
            packet().vlan(1),
            packet().vlan(2).vlan(3),
            packet().macs([2; 6], [4; 6]),
            packet().hop_limit(255),
            packet().source_port(1),
            packet().ipv4_options(&[1; 40]).extension(HOP_BY_HOP, &[]).extension(ROUTING, &[]),
            packet().extension(AUTHENTICATION, &[]),
            packet().length(200).fragment(0, true),
            packet().fragment(0, false),
            packet().length(9000),
        ];
        assert_eq!(scene.send(&packet(), 1), 1);
        let passed = scene.on_every_cpu(|_| variants.iter().map(|it| scene.send(it, 500)).sum());
        assert_eq!(passed, 499);
    }
}

fn no_second_identity_within_a_prefix(backend: Backend) {
    let policy = limit("source", "port = 1; per = 'source'; rate = '50/s'")
        + &limit("prefix", "port = 2; per = 'prefix'; rate = '50/s'");
    let scene = backend.scene(&policy);
    type Inside = fn(u64) -> String;
    let cases: [(u16, Inside, &str); 3] = [
        (1, |n| format!("2001:db8:0:2:{:x}::{n:x}", n << 8), "2001:db8:0:3::1"),
        (2, |n| format!("2001:db8:2:{:x}::{n:x}", n << 8), "2001:db8:3::1"),
        (2, |n| format!("192.0.2.{n}"), "192.0.3.0"),
    ];
    for (port, inside, neighbour) in cases {
        let from = |n| udp().from(inside(n)).port(port);
        assert_eq!(scene.send(&from(0), 1), 1);
        assert_eq!(scene.on_every_cpu(|_| scene.send_each((0..256).map(from))), 49);
        assert_eq!(scene.drain(&udp().from(neighbour).port(port)), 50);
    }
    // These two share their leading bits, and only the address family tells them apart.
    assert_eq!(scene.drain(&udp().from("32.1.13.184").port(1)), 50);
    assert_eq!(scene.drain(&udp().from("2001:db8::").port(1)), 50);
}

fn racing_to_make_an_entry_charges_once(backend: Backend) {
    let policy = limit("source", "per = 'source'; rate = '1/hour'; burst = 4");
    let frames: Vec<_> = (0..3000)
        .map(|host| udp().from(std::net::Ipv4Addr::from(0x0a00_0000 + host)).build())
        .collect();
    let passed = |scene: &limiter_tests::scene::Scene, frame: &[u8]| {
        (0..4).filter(|_| scene.passes(frame)).count() as u64
    };

    let (scene, arrived) = (backend.scene(&policy), AtomicU64::new(0));
    let in_step = scene.on_every_cpu(|_| {
        let turns = frames.iter().zip(1..).map(|(frame, turn)| {
            arrived.fetch_add(1, SeqCst);
            while arrived.load(SeqCst) < turn * cpus() {
                std::thread::yield_now();
            }
            passed(&scene, frame)
        });
        turns.sum()
    });
    let scene = backend.scene(&policy);
    assert_eq!(in_step, frames.iter().map(|frame| passed(&scene, frame)).sum::<u64>());
}
