//! Tests limits that share a parent.

use std::time::Duration;

use limiter_engine::compile::Compiled;
use limiter_lab::packet::udp;
use limiter_tests::{
    on_both,
    scene::{Backend, Scene},
};

on_both!(
    a_child_borrows_what_the_others_leave_idle,
    a_guarantee_holds_against_a_sibling_and_against_other_traffic,
    a_child_charges_its_cost_to_the_parent,
    all_cpus_together_keep_the_parents_bound,
);

const POLICY: &str = "
    [[limit]]\nname = 'link'\nper = 'total'\nprotocol = 'udp'\nrate = '1000/s'\nburst = 200
    [[limit]]\nname = 'dns'\nper = 'total'\nprotocol = 'udp'\nport = 53\nparent = 'link'
    rate = '300/s'\nburst = 30
    [[limit]]\nname = 'game'\nper = 'total'\nprotocol = 'udp'\nport = 27015\nparent = 'link'
    rate = '200/s'\nburst = 20\n";

/// Floods the ports in this order for ten seconds, after one second to settle. Returns what passed
/// per second.
fn rates<const N: usize>(scene: &Scene, ports: [u16; N]) -> [u64; N] {
    let mut passed = [0; N];
    for step in 0..1100 {
        scene.advance(Duration::from_millis(10));
        for (passed, port) in passed.iter_mut().zip(ports) {
            *passed += scene.drain(&udp().port(port)) * u64::from(step >= 100);
        }
    }
    passed.map(|passed| passed / 10)
}

fn a_child_borrows_what_the_others_leave_idle(backend: Backend) {
    let scene = backend.scene(POLICY);
    assert_eq!(rates(&scene, [53]), [1000]);
    let dropped: Vec<_> = scene.tally().rules.iter().map(|rule| rule.dropped).collect();
    assert_eq!(dropped, [0, 1100, 0]);
}

fn a_guarantee_holds_against_a_sibling_and_against_other_traffic(backend: Backend) {
    let scene = backend.scene(POLICY);
    assert_eq!(rates(&scene, [27015, 53]), [700, 300]);
    assert_eq!(rates(&scene, [9, 53, 27015]), [500, 300, 200]);
}

fn a_child_charges_its_cost_to_the_parent(backend: Backend) {
    let scene = backend.scene(&format!("{POLICY}cost = 2"));
    assert_eq!(rates(&scene, [27015]), [500]);
    assert_eq!(rates(&scene, [53, 27015]), [800, 100]);
}

fn all_cpus_together_keep_the_parents_bound(backend: Backend) {
    let scene = backend.scene(POLICY);
    let passed = [9, 53, 27015].map(|port| scene.flood(&udp().port(port), 1000));
    assert_eq!(passed, [150, 30, 20]);
}

#[test]
fn a_parent_that_cannot_keep_its_guarantees_is_refused() {
    for (written, instead, message) in [
        ("port = 53\nparent = 'link'", "parent = 'lnk'", "no limit has that name"),
        ("port = 53\nparent = 'link'", "port = 53\nparent = 'game'", "has a parent itself"),
        ("port = 53\nparent = 'link'", "port = 53\nparent = 'dns'", "has a parent itself"),
        ("protocol = 'udp'\nport = 53", "port = 53", "does not match all of its packets"),
        ("'300/s'", "'801/s'", "guaranteed more than"),
        ("'dns'\nper = 'total'", "'dns'\nper = 'port'", "counts differently"),
        ("burst = 200", "burst = 200\ncost = 2", "higher cost"),
        ("burst = 30", "algorithm = 'fixed-window'", "plain token buckets"),
    ] {
        let policy = POLICY.replace(written, instead).parse().unwrap();
        let refusal = Compiled::new(policy).err().expect(instead).to_string();
        assert!(refusal.contains(message), "{refusal}");
    }
}
