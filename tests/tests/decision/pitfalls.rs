//! Tests cases that limiters commonly get wrong.

use limiter_common::abi::Table;
use limiter_lab::packet::{
    ACK, DESTINATION_OPTIONS, FIN, HOP_BY_HOP, PSH, ROUTING, RST, SYN, arp, icmp, syn, tcp, udp,
};
use limiter_tests::{
    on_both,
    scene::{
        Backend, cpus,
        rules::{deny, limit},
    },
};

use crate::traffic::{SECOND, SMALL_TABLE, scattered_source, spoof, v4, v6, with_table};

on_both!(
    spoofed_sources_meet_the_port_limit_and_do_not_churn_the_table,
    one_source_on_many_ports_and_every_cpu_gets_one_bucket,
    a_limit_on_new_connections_leaves_established_flows_alone,
    a_flood_is_limited_the_same_under_tags_options_and_extensions,
    arp_and_neighbour_discovery_work_with_everything_denied,
    a_large_dns_answer_passes_in_fragments,
    a_full_table_lets_newcomers_in_and_keeps_heavy_sources_limited,
);

fn spoofed_sources_meet_the_port_limit_and_do_not_churn_the_table(backend: Backend) {
    let policy = limit("source", "per = 'source'; rate = '20/s'")
        + &limit("port", "per = 'port'; rate = '1000/s'");
    let scene = backend.scene(&policy);
    let share = |cpu| (1 + cpu..100_000).step_by(cpus() as usize);
    let passed = spoof(&scene, 0..1) + scene.on_every_cpu(|cpu| spoof(&scene, share(cpu)));
    assert_eq!(passed, 1000);
    let tally = scene.tally();
    assert_eq!(tally.rule("port").unwrap().dropped, 99_000);
    assert!(scene.entries(Table::Sources) as u64 <= passed + tally.raced);
}

fn one_source_on_many_ports_and_every_cpu_gets_one_bucket(backend: Backend) {
    let scene = backend.scene(&limit("source", "per = 'source'; rate = '1000/s'"));
    let passed = scene.on_every_cpu(|_| scene.send_each((0..5000).map(|port| v4().port(port))));
    // CPUs that race to make the entry may each charge one packet twice.
    assert!((1000 - cpus()..=1000).contains(&passed), "{passed} passed");
}

fn a_limit_on_new_connections_leaves_established_flows_alone(backend: Backend) {
    let scene =
        backend.scene(&limit("new", "only = 'new-connections'; per = 'source'; rate = '5/s'"));
    for source in ["192.0.2.1", "2001:db8::1"] {
        assert_eq!(scene.send(&syn().from(source), 100), 5);
        for flags in [ACK, ACK | PSH, SYN | ACK, FIN | ACK, RST] {
            assert_eq!(scene.send(&tcp().from(source).flags(flags), 100), 100);
        }
        for flags in [SYN | PSH, SYN | FIN, SYN | 0xc0] {
            assert_eq!(scene.send(&tcp().from(source).flags(flags), 100), 0);
        }
    }
}

fn a_flood_is_limited_the_same_under_tags_options_and_extensions(backend: Backend) {
    let scene = backend.scene(&limit("dns", "port = 53; per = 'source'; rate = '25/s'"));
    let chain = v6().extension(HOP_BY_HOP, &[]).extension(ROUTING, &[0; 22]);
    for packet in
        [v4(), v4().ipv4_options(&[1; 12]), v6(), chain.extension(DESTINATION_OPTIONS, &[])]
    {
        for tagged in [packet.clone(), packet.clone().vlan(7), packet.vlan(7).vlan(8)] {
            scene.advance(SECOND);
            assert_eq!(scene.send(&tagged.clone().port(53), 200), 25, "{tagged:?}");
            assert_eq!(scene.send(&tagged.port(54), 200), 200);
        }
    }
    assert_eq!(scene.tally().malformed, 0);
}

fn arp_and_neighbour_discovery_work_with_everything_denied(backend: Backend) {
    let scene = backend.scene(&deny("everything", ""));
    assert_eq!(scene.send_each([arp(), arp().vlan(5)]), 2);
    let discovery = |hops| (133..=137).map(move |it| icmp(it).from("fe80::1").hop_limit(hops));
    assert_eq!(scene.send_each(discovery(255)), 5);
    assert_eq!(scene.send_each(discovery(254)), 0);
    assert_eq!(scene.send_each([v4(), v6().hop_limit(255), syn(), icmp(8)]), 0);
}

fn a_large_dns_answer_passes_in_fragments(backend: Backend) {
    let policy = limit("answers", "source-port = 53; per = 'source'; rate = '1/s'")
        + &limit("fragments", "only = 'fragments'; per = 'source'; rate = '5kB/s'");
    let scene = backend.scene(&policy);
    for (packet, udp_length) in [(v4(), 38), (v6(), 66)] {
        let fragment = |offset, more, length| {
            packet.clone().source_port(53).fragment(offset, more).length(length).build()
        };
        let mut first = fragment(0, true, 1400);
        first[udp_length..][..2].copy_from_slice(&4000_u16.to_be_bytes());
        let answer = [first, fragment(1360, true, 1400), fragment(2720, false, 1340)];
        assert!(answer.iter().all(|frame| scene.passes(frame)));
        assert!(!answer.iter().any(|frame| scene.passes(frame)), "there is room for one");
    }
}

fn a_full_table_lets_newcomers_in_and_keeps_heavy_sources_limited(backend: Backend) {
    let scene = with_table(backend, &limit("source", "per = 'source'; rate = '20/s'"), SMALL_TABLE);
    let heavy: Vec<_> = (1..=10).map(|n| udp().from(scattered_source(n << 24))).collect();
    let (mut newcomers, mut passed) = (0, [0; 10]);
    for round in 0..=30 {
        newcomers += spoof(&scene, round * 2000..(round + 1) * 2000);
        for (packet, passed) in heavy.iter().zip(&mut passed) {
            *passed += scene.send(packet, 100);
        }
        scene.advance(SECOND / 10);
    }
    assert!(scene.entries(Table::Sources) > SMALL_TABLE as usize / 2);
    assert!(newcomers >= 62_000 * 99 / 100, "{newcomers} newcomers passed");
    assert!(passed.iter().all(|passed| (20..=20 + 60).contains(passed)), "{passed:?}");
}
