//! Tests the match key `payload-prefix`.

use limiter_lab::packet::{tcp, udp};
use limiter_tests::{
    on_both,
    scene::{Backend, rules::*},
};

on_both!(status_queries_are_limited_and_play_is_not, a_prefix_matches_as_starts_with_does);

fn status_queries_are_limited_and_play_is_not(backend: Backend) {
    let scene = backend
        .scene(&limit("status", "payload-prefix = 'ffffffff54'; per = 'total'; rate = '5/s'"));
    let query = b"\xff\xff\xff\xffTSource Engine Query\0";
    assert_eq!(scene.send(&udp().payload(query), 100), 5);
    assert_eq!(scene.send(&udp().from("2001:db8::1").vlan(7).payload(query), 100), 0);
    assert_eq!(scene.send(&tcp().payload(query), 100), 100);
    assert_eq!(scene.send(&udp().payload(b"\xff\xff\xff\xffU"), 100), 100);
}

fn a_prefix_matches_as_starts_with_does(backend: Backend) {
    let mut rng = fastrand::Rng::with_seed(11);
    // The bytes are mostly zeros, since a short payload is padded with zeros.
    let mut bytes = |most| -> Vec<u8> {
        (0..rng.usize(..=most)).map(|_| [0, 0, 0, 0, 0, 0, 1, 255][rng.usize(..8)]).collect()
    };
    for _ in 0..10 {
        let prefixes: Vec<_> = std::iter::repeat_with(|| bytes(16))
            .filter(|prefix| !prefix.is_empty())
            .take(6)
            .collect();
        let hex =
            |prefix: &Vec<u8>| prefix.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
        let rule = |(index, pair): (usize, &[Vec<u8>])| {
            limit(
                &format!("r{index}"),
                &format!(
                    "payload-prefix = {:?}; per = 'total'; rate = '1M/s'",
                    pair.iter().map(hex).collect::<Vec<_>>()
                ),
            )
        };
        let scene = backend.scene(&prefixes.chunks(2).enumerate().map(rule).collect::<String>());
        let cut_short = prefixes
            .iter()
            .flat_map(|prefix| (0..=prefix.len()).map(|length| prefix[..length].to_vec()));
        let payloads: Vec<_> = cut_short.chain((0..500).map(|_| bytes(20))).collect();
        for payload in &payloads {
            // Ethernet's own padding is no part of the payload.
            scene.passes(
                &[udp().payload(payload).build(), vec![0; payload.len() % 2 * 18]].concat(),
            );
        }
        for (rule, pair) in scene.tally().rules.iter().zip(prefixes.chunks(2)) {
            let expected = payloads
                .iter()
                .filter(|payload| pair.iter().any(|prefix| payload.starts_with(prefix)));
            assert_eq!(rule.matched, expected.count() as u64, "{pair:?}");
        }
    }
}
