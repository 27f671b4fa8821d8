//! Promise 4: nothing mints credit.

use limiter_common::abi::Table;
use limiter_tests::{
    on_both,
    scene::{
        Backend, Scene,
        rules::{deny, limit},
    },
};

use crate::traffic::{SECOND, SMALL_TABLE, spoof, v4, with_table};

on_both!(
    nothing_mints_credit_when_the_clock_steps_back,
    nothing_mints_credit_on_a_restart,
    nothing_mints_credit_on_eviction,
    nothing_mints_credit_when_the_rate_changes,
    nothing_mints_credit_when_rules_move,
    a_reload_keeps_spent_tokens_capped_at_the_new_burst,
    a_new_name_key_or_unit_starts_full,
);

fn client(rate: &str, burst: u64) -> String {
    limit("client", &format!("per = 'source'; rate = '{rate}'; burst = {burst}"))
}

/// Returns what one source can send now, from every CPU at once.
fn balance(scene: &Scene) -> u64 {
    scene.send(&v4(), 1) + scene.flood(&v4(), 1000)
}

fn nothing_mints_credit_when_the_clock_steps_back(backend: Backend) {
    let scene = backend.scene(&client("10/s", 100));
    scene.advance(60 * SECOND);
    assert_eq!(balance(&scene), 100);
    // The last of these goes back to before the policy was loaded.
    for step in [SECOND / 1000, SECOND, 30 * SECOND, 3600 * SECOND] {
        scene.rewind(step);
        assert_eq!(balance(&scene), 0);
        scene.advance(step);
        assert_eq!(balance(&scene), 0);
    }
    scene.advance(SECOND);
    assert_eq!(balance(&scene), 10);
}

fn nothing_mints_credit_on_a_restart(backend: Backend) {
    let policy = client("10/s", 100);
    let mut scene = backend.scene(&policy);
    assert_eq!(balance(&scene), 100);
    // Half a token is earned between restarts, and is neither lost nor rounded up.
    for earned in [0, 1, 0, 1] {
        scene.advance(SECOND / 20);
        let before = scene.tally();
        scene.reload(&policy);
        assert_eq!(scene.tally(), before);
        assert_eq!(balance(&scene), earned);
    }
}

fn nothing_mints_credit_on_eviction(backend: Backend) {
    let scene = with_table(backend, &client("1/hour", 100), SMALL_TABLE);
    assert_eq!(balance(&scene), 100);
    for round in 0..8 {
        // In this time each CPU may insert entries again, and its drop cache expires.
        scene.advance(SECOND);
        let sources = |cpu: u64| (0..4000).map(move |n| cpu << 20 | round << 12 | n);
        assert!(scene.on_every_cpu(|cpu| spoof(&scene, sources(cpu))) > 3900);
        assert!(scene.entries(Table::Sources) <= SMALL_TABLE as usize);
        assert_eq!(balance(&scene), 0);
    }
}

fn nothing_mints_credit_when_the_rate_changes(backend: Backend) {
    let mut scene = backend.scene(&client("10/s", 100));
    scene.advance(1000 * SECOND);
    assert_eq!(balance(&scene), 100);
    for (rate, five_tokens) in
        [("1000/s", SECOND / 200), ("1/min", 300 * SECOND), ("1M/s", SECOND / 200_000)]
    {
        scene.reload(&client(rate, 100));
        assert_eq!(balance(&scene), 0, "at {rate}");
        scene.advance(five_tokens);
        assert_eq!(balance(&scene), 5, "at {rate}");
    }
}

fn nothing_mints_credit_when_rules_move(backend: Backend) {
    let mut scene = backend.scene(&client("10/s", 100));
    assert_eq!(scene.send(&v4(), 70), 70);
    let others: String =
        (100..200).map(|port| deny(&format!("port {port}"), &format!("port = {port}"))).collect();
    scene.reload(&(others + &client("10/s", 100) + "protocol = 'udp'"));
    assert_eq!(balance(&scene), 30);
}

fn a_reload_keeps_spent_tokens_capped_at_the_new_burst(backend: Backend) {
    let mut scene = backend.scene(&client("10/s", 100));
    assert_eq!(scene.send(&v4(), 30), 30);
    scene.reload(&client("10/s", 50));
    assert_eq!(balance(&scene), 20, "30 of 50 were spent");
    scene.reload(&client("10/s", 200));
    assert_eq!(balance(&scene), 150, "50 of 200 were spent");
    scene.reload(&client("10/s", 20));
    assert_eq!(balance(&scene), 0);
    scene.advance(SECOND);
    assert_eq!(balance(&scene), 10, "the spending past the new burst is forgiven");
}

fn a_new_name_key_or_unit_starts_full(backend: Backend) {
    let mut scene = backend.scene(&client("10/s", 100));
    assert_eq!(balance(&scene), 100);
    let frame = v4().build().len();
    for policy in [
        limit("client", "per = 'prefix'; rate = '100/s'"),
        limit("client", "per = 'prefix'; ipv4-prefix = 16; rate = '100/s'"),
        limit("renamed", "per = 'total'; rate = '100/s'"),
        limit("renamed", &format!("per = 'total'; rate = '{}B/s'", 100 * frame)),
        client("10/s", 100),
    ] {
        scene.reload(&policy);
        assert_eq!(balance(&scene), 100, "{policy}");
    }
}
