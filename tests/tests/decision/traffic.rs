//! Defines the senders and sizes that several test modules share.

use std::{net::Ipv4Addr, time::Duration};

use limiter_engine::compile::TableSize;
use limiter_lab::packet::{Packet, udp};
use limiter_tests::scene::{Backend, Clock, Scene};

pub const SECOND: Duration = Duration::from_secs(1);
pub const SMALL_TABLE: u32 = 1024;

pub fn v4() -> Packet {
    udp().from("192.0.2.1")
}

pub fn v6() -> Packet {
    udp().from("2001:db8::1")
}

/// Returns a different source for each number, scattered over the address space.
pub fn scattered_source(number: u64) -> Ipv4Addr {
    let mixed = (number as u32).wrapping_mul(0x9e37_79b1);
    (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b).into()
}

/// Sends one packet from the [`scattered_source`] of each number, and returns how many passed.
pub fn spoof(scene: &Scene, numbers: impl Iterator<Item = u64>) -> u64 {
    let mut frame = v4().build();
    let passes = |number| {
        frame[26..30].copy_from_slice(&scattered_source(number).octets());
        u64::from(scene.passes(&frame))
    };
    numbers.map(passes).sum()
}

pub fn with_table(backend: Backend, policy: &str, keys: u32) -> Scene {
    backend.scene_with(policy, TableSize::new(keys).unwrap(), Clock::Scripted)
}
