//! An LRU map reuses an evicted element at once, so a slow CPU can write its TAT into the entry of
//! another key, even of another limit.

use limiter_lab::packet::udp;
use limiter_tests::{
    on_both,
    scene::{Backend, rules::*},
};

use crate::traffic::{SECOND, SMALL_TABLE, scattered_source, v4, with_table};

on_both!(
    another_limits_tat_costs_a_key_one_packet_and_mints_nothing,
    another_limits_tat_earns_no_ban,
    churn_on_a_tiny_table_shuts_nobody_out,
);

/// A TAT that a limit with a far higher rate could have written.
const FOREIGN: u64 = 1 << 55;

fn another_limits_tat_costs_a_key_one_packet_and_mints_nothing(backend: Backend) {
    for keys in ["rate = '1/h'; burst = 10", "rate = '10/day'; algorithm = 'fixed-window'"] {
        let scene = backend.scene(&limit("ten", &format!("per = 'source'; {keys}")));
        assert_eq!(scene.send(&v4(), 4), 4);
        scene.overwrite_entry("ten", &v4(), FOREIGN, 0);
        assert_eq!([scene.send(&v4(), 1), scene.drain(&v4())], [0, 6], "{keys}");
    }
}

fn another_limits_tat_earns_no_ban(backend: Backend) {
    let scene = backend.scene(&limit("ten", "per = 'source'; rate = '10/s'; ban = '1h'"));
    assert_eq!(scene.send(&v4(), 1), 1);
    scene.overwrite_entry("ten", &v4(), FOREIGN, FOREIGN);
    assert_eq!([scene.send(&v4(), 1), scene.send(&v4(), 10)], [0, 9]);
    scene.advance(SECOND);
    assert_eq!(scene.send(&v4(), 1), 1);
}

fn churn_on_a_tiny_table_shuts_nobody_out(backend: Backend) {
    const SOURCES: u64 = 2 * SMALL_TABLE as u64;
    // The virtual time of the fast limit runs a million times as fast as that of the slow one.
    let slow = limit("slow", "protocol = 'udp'; port = 1; per = 'source'; rate = '100/s'");
    let fast = limit("fast", "protocol = 'udp'; port = 2; per = 'source'; rate = '100M/s'");
    let scene = with_table(backend, &(slow + &fast), SMALL_TABLE);
    let frames = |port| {
        Vec::from_iter((0..SOURCES).map(|n| udp().from(scattered_source(n)).port(port).build()))
    };
    let frames = [frames(1), frames(2)];
    for _ in 0..20 {
        scene.advance(60 * SECOND);
        scene.on_every_cpu(|cpu| {
            frames[cpu as usize % 2].iter().filter(|frame| scene.passes(frame)).count() as u64
        });
    }
    scene.advance(60 * SECOND);
    let shut_out = frames[0].iter().filter(|frame| !scene.passes(frame) && !scene.passes(frame));
    assert_eq!(shut_out.count(), 0);
}
