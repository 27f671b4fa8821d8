//! The drop cache holds many sources, and changes no verdict.

use limiter_lab::packet::udp;
use limiter_tests::{
    on_both,
    scene::{Backend, rules::limit},
};

use crate::traffic::{SECOND, scattered_source};

on_both!(
    each_bot_gets_its_token_at_the_instant_that_it_is_due,
    a_cached_bot_is_free_under_other_limits
);

fn each_bot_gets_its_token_at_the_instant_that_it_is_due(backend: Backend) {
    let scene = backend.scene(&limit("bots", "per = 'source'; rate = '20/s'; burst = 2"));
    let round = |bots: std::ops::Range<u64>| {
        scene.send_each(bots.map(|bot| udp().from(scattered_source(bot))))
    };
    assert_eq!([round(0..200), round(0..200), round(0..200)], [200, 200, 0]);
    for _ in 0..3 {
        scene.advance(SECOND / 20 - SECOND / 1000);
        assert_eq!([round(0..200), round(0..200)], [0, 0]);
        scene.advance(SECOND / 1000);
        assert_eq!([round(0..200), round(0..200)], [200, 0]);
    }
    assert_eq!(round(200..400), 200);
}

fn a_cached_bot_is_free_under_other_limits(backend: Backend) {
    let on = |port| {
        limit(
            &format!("port {port}"),
            &format!("protocol = 'udp'; port = {port}; per = 'source'; rate = '1/s'; burst = 1"),
        )
    };
    let scene = backend.scene(&(on(1) + &on(2)));
    let send = |bot, port| scene.send(&udp().from(scattered_source(bot)).port(port), 3);
    assert_eq!([send(1, 1), send(2, 2), send(1, 2), send(2, 1), send(1, 1)], [1, 1, 1, 1, 0]);
}
