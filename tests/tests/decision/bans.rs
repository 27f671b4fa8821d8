//! Tests manual bans, and the bans that rules make.

use std::{net::Ipv4Addr, time::Duration};

use limiter_common::abi::Table;
use limiter_engine::compile::TableSize;
use limiter_lab::packet::{arp, syn, udp};
use limiter_tests::{
    on_both,
    scene::{Backend, Clock, rules::*},
};

use crate::traffic::SECOND;

on_both!(
    a_source_over_its_limit_is_banned_on_the_rules_traffic_alone,
    drops_never_extend_a_ban,
    a_source_within_its_limit_is_never_banned,
    a_shared_limit_with_no_room_bans_nobody,
    spending_inherited_from_a_shared_cell_causes_no_ban,
    a_ban_outlasts_a_reload_and_a_flood_of_sources,
    a_shadow_rule_counts_its_bans_and_drops_nothing,
    a_manual_ban_reaches_all_traffic_until_it_expires,
    an_allow_comes_before_a_manual_ban,
);

const MINUTE: Duration = Duration::from_secs(60);

fn dns(keys: &str) -> String {
    limit("dns", &format!("port = 53; per = 'source'; rate = '10/s'; ban = '10min'{keys}"))
}

fn a_source_over_its_limit_is_banned_on_the_rules_traffic_alone(backend: Backend) {
    for (source, sibling, neighbour) in
        [("192.0.2.1", "192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2", "2001:db8:1::1")]
    {
        let scene = backend.scene(&dns(""));
        assert_eq!(scene.send(&udp().from(source).port(53), 100), 10);
        scene.advance(MINUTE);
        assert_eq!(scene.send(&udp().from(sibling).port(53), 5), 0);
        assert_eq!(scene.send(&udp().from(source).port(54), 5), 5);
        assert_eq!(scene.send(&udp().from(neighbour).port(53), 5), 5);
        let tally = scene.tally();
        assert_eq!(
            [tally.dropped, tally.rules[0].dropped, tally.rules[0].banned, tally.banned],
            [95, 1, 94, 94]
        );
    }
}

fn drops_never_extend_a_ban(backend: Backend) {
    let (scene, query) = (backend.scene(&dns("")), udp().port(53));
    for _ in 0..2 {
        assert_eq!(scene.drain(&query), 10);
        for _ in 0..600 {
            assert_eq!(scene.send(&query, 3), 0);
            scene.advance(SECOND);
        }
    }
    assert_eq!(scene.send(&query, 10), 10);
}

fn a_source_within_its_limit_is_never_banned(backend: Backend) {
    let scene = backend.scene(&dns(""));
    for _ in 0..100 {
        assert_eq!(scene.send(&udp().port(53), 10), 10);
        scene.advance(SECOND);
    }
}

fn a_shared_limit_with_no_room_bans_nobody(backend: Backend) {
    let scene = backend.scene(&(dns("") + &limit("all", "per = 'total'; rate = '5/s'")));
    assert_eq!(scene.flood(&udp().port(53), 1000), 5);
    scene.advance(SECOND);
    assert_eq!(scene.send(&udp().port(53), 5), 5);
    assert_eq!(scene.entries(Table::Offenders), 0);
}

fn spending_inherited_from_a_shared_cell_causes_no_ban(backend: Backend) {
    let policy = limit("slow", "per = 'source'; rate = '1/hour'; burst = 4; ban = '1hour'");
    let scene = backend.scene_with(&policy, TableSize::new(1024).unwrap(), Clock::Scripted);
    let from = |host: u32| udp().from(Ipv4Addr::from(0x0a00_0000 + host));
    // Each source keeps within its burst, but there are so many that they share cells.
    let passed: u64 = (0..3000).map(|host| scene.send(&from(host), 3)).sum();
    assert!(passed < 8000, "only {passed} passing would show that cells are shared");
    assert_eq!(scene.entries(Table::Offenders), 0);

    // A source that inherits spending and also floods is banned for its own packets.
    let crowded = (3000..4000).find(|&host| scene.send(&from(host), 2) == 1).unwrap();
    assert_eq!(scene.send(&from(crowded), 10), 0);
    assert_eq!(scene.entries(Table::Offenders), 1);
}

fn a_ban_outlasts_a_reload_and_a_flood_of_sources(backend: Backend) {
    let mut scene = backend.scene_with(&dns(""), TableSize::new(1024).unwrap(), Clock::Scripted);
    let query = udp().from("192.0.2.1").port(53);
    scene.drain(&query);
    scene.ban(&[("192.0.2.2", 10 * MINUTE)]);
    for host in 0..20_000 {
        scene.advance(Duration::from_millis(1));
        scene.send(&query.clone().from(Ipv4Addr::from(0x0a00_0000 + host)), 1);
    }
    scene.reload(&dns("; burst = 2"));
    assert_eq!(scene.send_each([query.clone(), query.clone().from("192.0.2.2")]), 0);

    scene.reload(&limit("dns", "port = 53; per = 'source'; rate = '10/s'"));
    assert_eq!(scene.send(&query, 1), 1, "a rule that no longer bans holds nobody");
}

fn a_shadow_rule_counts_its_bans_and_drops_nothing(backend: Backend) {
    let scene = backend.scene(&dns("; mode = 'shadow'"));
    assert_eq!(scene.send(&udp().port(53), 20), 20);
    scene.advance(MINUTE);
    assert_eq!(scene.send(&udp().port(53), 5), 5);
    let tally = scene.tally();
    assert_eq!([tally.dropped, tally.banned, tally.rules[0].would_drop], [0, 0, 15]);
}

fn a_manual_ban_reaches_all_traffic_until_it_expires(backend: Backend) {
    let mut scene = backend.scene(&dns(""));
    scene.ban(&[
        ("192.0.2.0/24", 2 * MINUTE),
        ("192.0.2.7", MINUTE),
        ("192.0.2.8", 3 * MINUTE),
        ("2001:db8::/48", MINUTE),
    ]);
    let passing = |scene: &limiter_tests::scene::Scene| {
        ["192.0.2.7", "192.0.2.8", "192.0.3.1", "2001:db8::9"]
            .map(|source| scene.send_each([udp().from(source).port(53), syn().from(source)]))
    };
    for expected in [[0, 0, 2, 0], [0, 0, 2, 2], [2, 0, 2, 2], [2, 2, 2, 2]] {
        assert_eq!(passing(&scene), expected);
        assert_eq!(scene.send(&arp().from("192.0.2.7"), 1), 1);
        scene.advance(MINUTE);
    }
    let tally = scene.tally();
    assert_eq!([tally.dropped, tally.banned, tally.rules[0].matched], [12, 12, 10]);
}

fn an_allow_comes_before_a_manual_ban(backend: Backend) {
    let mut scene = backend.scene(&allow("ssh", "port = 22"));
    scene.ban(&[("0.0.0.0/0", MINUTE)]);
    assert_eq!([22, 23].map(|port| scene.send(&syn().port(port), 1)), [1, 0]);
}
