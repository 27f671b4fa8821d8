//! Tests captures that are truncated, offloaded or two-way, or whose clocks jump.

use limiter_lab::packet::{tcp, udp};
use limiter_tests::scene::rules::limit;

use crate::{
    EPOCH, SECOND, TEN_PER_SOURCE,
    fixtures::{ByteOrder, Workdir, map_records, packet_train, pcap, warns},
};

#[test]
fn no_snap_length_makes_a_packet_malformed_or_shorter() {
    let dir = Workdir::new(TEN_PER_SOURCE);
    let v6 = udp().from("2001:db8::1").vlan(7).extension(60, &[0; 6]);
    dir.write(
        "in",
        pcap(&[packet_train(tcp().length(900), 1), packet_train(v6.length(900), 1)].concat()),
    );
    for snap in [1, 14, 20, 34, 37, 40, 59, 66, 70] {
        let report = dir.shell(&format!("editcap -s {snap} in - | replay - --json")).json();
        assert_eq!([&report["malformed"], &report["passed_bytes"]], [0, 1800], "{snap}");
        assert!(warns(&report, "snap length") == (snap < 70) || snap == 59, "{snap}");
    }
}

#[test]
fn an_offloaded_segment_is_one_packet_of_its_whole_length() {
    let mut segment = tcp().build();
    segment[16..18].fill(0);
    segment.resize(200_000, 0);
    let capture = pcap(&vec![(EPOCH, segment); 5]);
    for (burst, passed) in [("600kB", 3), ("100kB", 0)] {
        let keys = format!("per = 'source'; rate = '1kB/s'; burst = '{burst}'");
        let report = Workdir::new(&limit("bytes", &keys)).replay(&capture, "");
        assert_eq!(["packets", "passed", "malformed"].map(|key| &report[key]), [5, passed, 0]);
        assert!(warns(&report, "offload"));
        assert_eq!(warns(&report, "exceed the burst"), passed == 0);
    }
}

#[test]
fn time_never_steps_back_and_one_wild_stamp_moves_nothing() {
    let dir = Workdir::new("");
    let cases: [(&[u64], &[u64]); 6] = [
        (&[500, 501, 0, 502, 503], &[0, 1, 1, 2, 3]),
        (&[500, 501, 999_999, 502, 503], &[0, 1, 1, 2, 3]),
        (&[999_999, 500, 501, 502], &[0, 0, 1, 2]),
        (&[500, 501, 100, 101, 102], &[0, 1, 1, 2, 3]),
        (&[500, 500, 100, 100, 500, 500, 100, 501], &[0, 0, 0, 0, 0, 0, 0, 1]),
        (&[500, 900, 901, 2000], &[0, 400, 401, 1500]),
    ];
    for (stamps, expected) in cases {
        let packets = Vec::from_iter(stamps.iter().map(|stamp| (stamp * SECOND, udp().build())));
        let times = map_records(&dir.write("in", pcap(&packets)), |record| record.time / SECOND);
        assert_eq!(times.unwrap(), expected, "{stamps:?}");
    }
}

#[test]
fn a_clock_that_swings_mints_nothing() {
    let dir = Workdir::new(&limit("ten", "per = 'source'; rate = '10/s'"));
    for swing in [SECOND / 2, 5 * SECOND, EPOCH] {
        let packets = Vec::from_iter((0..999).map(|n| (EPOCH - n / 3 % 2 * swing, udp().build())));
        assert_eq!(dir.replay(pcap(&packets), "")["passed"], 10);
    }
}

#[test]
fn only_what_the_host_received_is_judged() {
    let dir = Workdir::new(TEN_PER_SOURCE);
    let between = |from: &str, to: &str, count| packet_train(udp().from(from).to(to), count);
    let both_ways = [
        between("192.0.2.1", "198.51.100.1", 3),
        between("198.51.100.1", "192.0.2.1", 4),
        between("2001:db8::1", "2001:db8:1::1", 5),
    ];
    let capture = pcap(&both_ways.concat());
    let report = dir.replay(&capture, "--host 198.51.100.1 --host 2001:db8:1::/48");
    assert_eq!([&report["packets"], &report["left_out"]["elsewhere"]], [8, 4]);
    assert!(warns(&dir.replay(&capture, "--host 203.0.113.1"), "--host"));

    let cooked = |kind| (EPOCH, [&[0, kind], &udp().build()[..]].concat());
    let report = dir.replay(ByteOrder::Little.pcap(113, 1, &[0, 4, 4, 1, 2].map(cooked)), "");
    assert_eq!([&report["packets"], &report["left_out"]["sent"]], [3, 2]);
}
