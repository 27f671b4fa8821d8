//! Tests by the counters what becomes of the excess under `reject`, `mark` and `redirect`.

use limiter_lab::packet::{
    ACK, AUTHENTICATION, DESTINATION_OPTIONS, Packet, RST, icmp, protocol, syn, tcp, udp,
};
use limiter_tests::{
    on_both,
    scene::{
        Backend,
        rules::{allow, deny, limit},
    },
};

on_both!(
    only_the_excess_is_rejected_and_it_counts_as_dropped,
    errors_fragments_and_groups_are_never_answered,
    each_rule_s_answers_have_limits_of_their_own,
    a_banned_source_gets_no_answer,
    rejecting_takes_none_of_a_packet_s_eight_limits,
    a_marked_packet_is_charged_to_every_limit_that_drops,
    a_dropped_packet_is_charged_to_no_limit_that_marks,
    one_noisy_source_does_not_get_the_others_marked,
    a_mark_is_not_left_over_for_the_next_packet,
    a_reserve_keeps_known_clients_unmarked,
    the_excess_is_redirected_and_counts_as_dropped,
    in_shadow_nothing_is_answered_marked_or_redirected,
    a_new_action_keeps_the_buckets,
);

const V6: &str = "2001:db8::1";

fn total(name: &str, rate: u32, keys: &str) -> String {
    limit(name, &format!("per = 'total'; rate = '{rate}/day'; {keys}"))
}

fn only_the_excess_is_rejected_and_it_counts_as_dropped(backend: Backend) {
    let scene = backend.scene(&total("all", 3, "action = 'reject'"));
    assert_eq!(scene.send(&syn(), 10), 3);
    let tally = scene.tally();
    assert_eq!((tally.packets, tally.dropped, tally.outcomes.rejected), (10, 7, 7));
    assert_eq!((tally.rules[0].dropped, tally.rules[0].outcomes.rejected), (7, 7));
}

fn errors_fragments_and_groups_are_never_answered(backend: Backend) {
    let scene = backend.scene(&deny("all", "action = 'reject'"));
    let (one, group) = ([2, 0, 0, 0, 0, 1], [1, 0, 0x5e, 0, 0, 1]);
    let in_both =
        |packets: Vec<Packet>| packets.into_iter().flat_map(|it| [it.clone(), it.from(V6)]);
    let silent = in_both(vec![
        tcp().flags(RST),
        tcp().flags(RST | ACK),
        tcp().flags(RST).extension(AUTHENTICATION, &[]),
        udp().fragment(1480, false),
        tcp().fragment(1480, true),
        udp().macs(one, [0xff; 6]),
        syn().macs(one, group),
        syn().macs(group, one),
        protocol(47).payload(b"short"),
    ])
    .chain([0, 3, 4, 5, 11, 12, 40].map(icmp))
    .chain([1, 2, 3, 4, 100, 129, 137].map(|message| icmp(message).from(V6)))
    .chain(
        ["0.0.0.0", "127.0.0.1", "224.0.0.1", "255.255.255.255", "::", "::1", "ff02::1"]
            .map(|it| syn().from(it)),
    )
    .chain(["224.0.0.1", "255.255.255.255", "ff02::1"].map(|it| udp().to(it)))
    .chain([udp().from(V6).extension(DESTINATION_OPTIONS, &[0; 100])]);
    for packet in silent {
        assert_eq!((scene.send(&packet, 1), scene.tally().outcomes.rejected), (0, 0), "{packet:?}");
    }
    assert_eq!(scene.tally().malformed, 0);

    let answered = in_both(vec![
        syn(),
        tcp().vlan(1).vlan(2),
        udp(),
        udp().length(1400).fragment(0, true),
        syn().extension(AUTHENTICATION, &[]),
        protocol(47).payload(&[0; 8]),
    ]);
    for (before, packet) in (0..).zip(answered.chain([icmp(8), icmp(128).from(V6)])) {
        assert_eq!(scene.send(&packet, 1), 0);
        assert_eq!(scene.tally().outcomes.rejected, before + 1, "{packet:?}");
    }
}

fn each_rule_s_answers_have_limits_of_their_own(backend: Backend) {
    let keys = "action = 'reject'; reject-rate = '50/day'; reject-prefix-rate = '20/day'";
    let scene = backend.scene(&(deny("a", &format!("port = 1; {keys}")) + &deny("b", keys)));
    let rejected = || Vec::from_iter(scene.tally().rules.iter().map(|it| it.outcomes.rejected));
    // A packet that is never answered is not charged to the limits on replies.
    scene.send(&tcp().flags(RST).port(1).from("192.0.2.1"), 100);
    scene.send_each((0..100).map(|host| syn().port(1).from(format!("192.0.2.{host}"))));
    assert_eq!(rejected(), [20, 0]);
    scene.send_each((0..100).map(|network| syn().port(1).from(format!("10.0.{network}.1"))));
    scene.send(&syn().port(2).from("192.0.2.1"), 5);
    assert_eq!(rejected(), [50, 5]);
    assert_eq!(scene.tally().dropped, 305);
}

fn a_banned_source_gets_no_answer(backend: Backend) {
    let keys = "per = 'source'; rate = '2/day'; ban = '1h'; action = 'reject'";
    let scene = backend.scene(&limit("ssh", keys));
    assert_eq!(scene.send(&syn(), 20), 2);
    let tally = scene.tally();
    assert_eq!((tally.outcomes.rejected, tally.banned), (1, 17));
}

fn rejecting_takes_none_of_a_packet_s_eight_limits(backend: Backend) {
    let rule = |n: u32| total(&format!("limit {n}"), 10 - n, "action = 'reject'");
    let scene = backend.scene(&(0..8).map(rule).collect::<String>());
    assert_eq!(scene.send(&udp(), 10), 3);
    assert_eq!(scene.tally().rule("limit 7").unwrap().outcomes.rejected, 7);
}

fn a_marked_packet_is_charged_to_every_limit_that_drops(backend: Backend) {
    let scene = backend.scene(&(total("soft", 3, "action = 'mark'") + &total("hard", 10, "")));
    assert_eq!(scene.send(&udp(), 25), 10);
    let tally = scene.tally();
    assert_eq!((tally.passed, tally.dropped, tally.outcomes.marked), (10, 15, 7));
    let soft = tally.rule("soft").unwrap();
    assert_eq!((soft.matched, soft.dropped, soft.outcomes.marked), (25, 0, 7));
}

fn a_dropped_packet_is_charged_to_no_limit_that_marks(backend: Backend) {
    let scene =
        backend.scene(&(total("soft", 5, "action = 'mark'") + &total("hard", 1, "port = 1")));
    assert_eq!([scene.send(&udp().port(1), 100), scene.send(&udp().port(2), 6)], [1, 6]);
    assert_eq!(scene.tally().outcomes.marked, 2);
}

fn one_noisy_source_does_not_get_the_others_marked(backend: Backend) {
    let each = limit("each", "per = 'source'; rate = '5/day'; action = 'mark'");
    let scene = backend.scene(&(each + &total("all", 10, "action = 'mark'")));
    assert_eq!(scene.send(&udp().from("192.0.2.1"), 100), 100);
    assert_eq!(scene.send(&udp().from("192.0.2.2"), 5), 5);
    assert_eq!(scene.tally().outcomes.marked, 95);
}

fn a_mark_is_not_left_over_for_the_next_packet(backend: Backend) {
    let policy =
        allow("office", "from = '192.0.2.1'") + &total("soft", 1, "port = 1; action = 'mark'");
    let scene = backend.scene(&policy);
    let arp = limiter_lab::packet::arp();
    for other in [udp().port(2), udp().port(1).from("192.0.2.1"), arp] {
        assert_eq!(scene.send_each([udp().port(1), other]), 2);
    }
    assert_eq!(scene.tally().outcomes.marked, 2);
}

fn a_reserve_keeps_known_clients_unmarked(backend: Backend) {
    let scene =
        backend.scene(&total("soft", 10, "action = 'mark'; reserve = '30%'; known = '192.0.2.1'"));
    assert_eq!([scene.send(&udp(), 20), scene.send(&udp().from("192.0.2.1"), 3)], [20, 3]);
    assert_eq!(scene.tally().outcomes.marked, 13);
}

fn the_excess_is_redirected_and_counts_as_dropped(backend: Backend) {
    let away = "action = 'redirect'; redirect-to = 'lo'";
    let scene = backend.scene(&(total("a", 3, away) + &deny("b", &format!("port = 2; {away}"))));
    assert_eq!([scene.send(&udp(), 10), scene.send(&udp().port(2), 2)], [3, 0]);
    let tally = scene.tally();
    assert_eq!((tally.dropped, tally.outcomes.redirected), (9, 9));
    assert_eq!(Vec::from_iter(tally.rules.iter().map(|it| it.outcomes.redirected)), [7, 2]);
}

fn in_shadow_nothing_is_answered_marked_or_redirected(backend: Backend) {
    let policy = [
        total("reject", 2, "port = 1; mode = 'shadow'; action = 'reject'"),
        total("redirect", 3, "port = 2; mode = 'shadow'; action = 'redirect'; redirect-to = 'lo'"),
        total("mark", 4, "port = 3; mode = 'shadow'; action = 'mark'"),
        // This limit sees the packets that the one above would mark, as it would if both were
        // enforced.
        total("drop", 9, "port = 3; mode = 'shadow'"),
    ];
    let scene = backend.scene(&policy.concat());
    assert_eq!([1, 2, 3].map(|port| scene.send(&udp().port(port), 10)), [10; 3]);
    let tally = scene.tally();
    assert_eq!(Vec::from_iter(tally.rules.iter().map(|it| it.would_drop)), [8, 7, 0, 1]);
    let done = tally.outcomes;
    assert_eq!([done.rejected, done.redirected, done.marked, done.would_mark], [0, 0, 0, 6]);
}

fn a_new_action_keeps_the_buckets(backend: Backend) {
    let mut scene = backend.scene(&total("all", 5, "action = 'mark'"));
    scene.send(&udp(), 4);
    scene.reload(&total("all", 5, "action = 'reject'"));
    assert_eq!(scene.send(&udp(), 3), 1);
    scene.reload(&total("all", 5, ""));
    assert_eq!((scene.send(&udp(), 3), scene.tally().outcomes.rejected), (0, 2));
}
