//! Damaged captures end in an error or a warning, never in a panic, a hang or a huge record.

use std::fs;

use limiter_common::packet::{Packet, parse};
use limiter_lab::packet::{syn, udp};

use crate::desk::{Desk, Order, each, pcap, train};

#[test]
fn the_reader_survives_any_damage() {
    let desk = Desk::new("");
    let packets = [train(syn(), 3), train(udp().from("2001:db8::1").vlan(1), 3)].concat();
    let mut seeds = Vec::from([0, 1, 101, 113, 276].map(|link| Order::Big.pcap(link, 1, &packets)));
    for order in [Order::Little, Order::Big] {
        let interface = order.interface(101, &[(9, 9, 1), (14, 5, 8), (13, 4, 1)]);
        let packet = order.packet(0, 1, 1, &packets[0].1[14..]);
        let simple = order.block(3, &[(8, 4)], &[0x45; 8], &[]);
        seeds.push([order.section(), interface, packet.repeat(3), simple].concat());
    }
    desk.write("in", pcap(&packets));
    desk.shell("gzip -n in").success();
    seeds.push(fs::read(desk.path("in.gz")).unwrap());

    let (mut rng, mut read) = (fastrand::Rng::with_seed(1), 0);
    for round in 0..8000 {
        let mut file = seeds[round % seeds.len()].clone();
        for _ in 0..rng.usize(1..5) {
            let at = rng.usize(..file.len());
            match rng.u8(..8) {
                0 => file.truncate(at + 1),
                1 => file.insert(at, rng.u8(..)),
                2 | 3 => file.iter_mut().skip(at & !3).take(4).for_each(|byte| *byte = 0xff),
                4 => file.iter_mut().skip(at & !3).take(4).for_each(|byte| *byte = 0),
                _ => file[at] = rng.u8(..),
            }
        }
        let (path, mut time) = (desk.write("in", &file), 0);
        let outcome = each(&path, |record| {
            assert!(record.time >= time && record.bytes.len() <= record.length as usize);
            assert!(record.bytes.len() < 1000);
            time = record.time;
            (parse(&record, &mut Packet::default()), record.addresses())
        });
        read += usize::from(outcome.is_ok());
        fs::remove_file(path).unwrap();
    }
    assert!((1000..7000).contains(&read), "{read} of 8000 were readable");
}
