//! Tests windows, logs and even spacing against a reference that keeps every packet's time.

use std::time::Duration;

use limiter_engine::compile::TableSize;
use limiter_lab::packet::{Packet, udp};
use limiter_tests::{
    on_both,
    scene::{Backend, Clock, Scene},
};

use crate::traffic::SECOND;

on_both!(
    every_algorithm_agrees_with_a_naive_reference,
    all_cpus_together_get_one_allowance,
    a_fixed_window_lets_two_bursts_through_at_its_boundary_and_the_others_do_not,
    a_packet_that_another_limit_refuses_is_not_counted,
    a_reload_keeps_what_is_spent_whether_the_amount_rises_or_falls,
    a_shorter_log_still_counts_its_last_entries,
    eviction_forgets_no_window_and_no_log,
    a_cost_weighs_each_packet,
    a_source_that_overruns_is_banned_under_every_algorithm,
);

const ALGORITHMS: [&str; 4] = ["leaky-bucket", "fixed-window", "sliding-window", "sliding-log"];
const COUNTED: [&str; 3] = ["fixed-window", "sliding-window", "sliding-log"];

fn limit(algorithm: &str, rate: &str) -> String {
    format!("[[limit]]\nname = 'it'\nper = 'source'\nalgorithm = '{algorithm}'\nrate = '{rate}'\n")
}

fn client() -> Packet {
    udp().from("192.0.2.1")
}

/// The time and the weight of each packet that passed.
type Log = Vec<(u128, u128)>;

fn has_room(
    algorithm: &str,
    amount: u128,
    period: u128,
    log: &Log,
    now: u128,
    weight: u128,
) -> bool {
    let sum = |from: u128, to: u128| -> u128 {
        log.iter().filter(|(time, _)| (from..to).contains(time)).map(|(_, weight)| weight).sum()
    };
    let opened = now - now % period;
    match algorithm {
        "leaky-bucket" => {
            log.last().is_none_or(|(time, last)| (now - time) * amount >= last * period)
        }
        "fixed-window" => sum(opened, now + 1) + weight <= amount,
        "sliding-window" => {
            let before = sum(opened - period, opened) * (opened + period - now);
            before + (sum(opened, now + 1) + weight) * period <= amount * period
        }
        _ => sum(now + 1 - period, now + 1) + weight <= amount,
    }
}

fn every_algorithm_agrees_with_a_naive_reference(backend: Backend) {
    let mut rng = fastrand::Rng::with_seed(7);
    for algorithm in ALGORITHMS {
        let mut rates = vec![("5/10s", 5, 10), ("32/s", 32, 1), ("1/min", 1, 60)];
        rates.extend((algorithm != "sliding-log").then_some(("8kB/s", 8000, 1)));
        for (rate, amount, seconds) in rates {
            let scene = backend.scene(&limit(algorithm, rate));
            let (period, mut logs) = (seconds * 1_000_000_000, [Log::new(), Log::new()]);
            for step in 0..1500 {
                // Times lie on a grid, so that packets also fall exactly on boundaries.
                let longest = if rng.u8(..) < 2 { 2400 } else { 14 };
                scene.advance(Duration::from_millis(seconds as u64 * rng.u64(..longest) / 2 * 2));
                let sender = rng.usize(..2);
                let frame = udp()
                    .from(["192.0.2.1", "2001:db8::1"][sender])
                    .length(rng.usize(70..1500))
                    .build();
                let weight = if rate.contains('B') { frame.len() as u128 } else { 1 };
                let (now, log) = (scene.now().as_nanos(), &mut logs[sender]);
                let room = |now| has_room(algorithm, amount, period, log, now, weight);
                let passed = scene.passes(&frame);
                // A leaky bucket's virtual time has a resolution of 16 µs at worst.
                let within_a_quantum = algorithm == "leaky-bucket"
                    && log.last().is_some_and(|(time, _)| now > *time)
                    && room(now - 16_384) != room(now + 16_384);
                assert!(passed == room(now) || within_a_quantum, "{algorithm} {rate}, step {step}");
                log.extend(passed.then_some((now, weight)));
            }
            assert!((10..1450).contains(&(logs[0].len() + logs[1].len())), "{algorithm} {rate}");
        }
    }
}

fn all_cpus_together_get_one_allowance(backend: Backend) {
    for algorithm in ALGORITHMS {
        let scene = backend.scene(&limit(algorithm, "30/s"));
        for _ in 0..20 {
            let allowance = if algorithm == "leaky-bucket" { 1 } else { 30 };
            assert_eq!(scene.flood(&client(), 200), allowance, "{algorithm}");
            scene.advance(2 * SECOND);
        }
    }
}

fn a_fixed_window_lets_two_bursts_through_at_its_boundary_and_the_others_do_not(backend: Backend) {
    for (algorithm, second_burst) in COUNTED.into_iter().zip([20, 0, 0]) {
        let scene = backend.scene(&limit(algorithm, "20/min"));
        scene.advance(59 * SECOND);
        assert_eq!(scene.drain(&client()), 20);
        scene.advance(2 * SECOND);
        assert_eq!(scene.drain(&client()), second_burst, "{algorithm}");
    }
}

fn a_packet_that_another_limit_refuses_is_not_counted(backend: Backend) {
    for algorithm in COUNTED {
        let narrow = "[[limit]]\nname = 'port'\nper = ['source', 'port']\nport = 53\nrate = '2/h'";
        let scene = backend.scene(&(limit(algorithm, "10/h") + narrow));
        assert_eq!(scene.send(&client().port(53), 100), 2);
        assert_eq!(scene.drain(&client().port(54)), 8, "{algorithm}");
    }
}

fn a_reload_keeps_what_is_spent_whether_the_amount_rises_or_falls(backend: Backend) {
    for algorithm in COUNTED {
        let mut scene = backend.scene(&limit(algorithm, "10/min"));
        assert_eq!(scene.send(&client(), 6), 6);
        scene.advance(SECOND);
        scene.reload(&limit(algorithm, "8/min"));
        assert_eq!(scene.drain(&client()), 2, "{algorithm}");
        scene.reload(&limit(algorithm, "30/min"));
        assert_eq!(scene.drain(&client()), 22, "{algorithm}");
        scene.reload(&limit(algorithm, "30/h"));
        assert_eq!(scene.drain(&client()), 0, "{algorithm}");
        scene.advance(7200 * SECOND);
        assert_eq!(scene.drain(&client()), 30, "{algorithm}");
    }
}

fn a_shorter_log_still_counts_its_last_entries(backend: Backend) {
    let mut scene = backend.scene(&limit("sliding-log", "5/min"));
    scene.send(&client(), 3);
    scene.advance(30 * SECOND);
    scene.send(&client(), 2);
    scene.advance(30 * SECOND);
    scene.reload(&limit("sliding-log", "3/min"));
    assert_eq!(scene.drain(&client()), 1);
}

fn churn(scene: &Scene) {
    for index in 0..20_000_u32 {
        scene.advance(Duration::from_micros(40));
        let source = std::net::Ipv4Addr::from(0x0a00_0000 + index).to_string();
        scene.send(&udp().from(source.as_str()).port(9), 1);
    }
}

fn eviction_forgets_no_window_and_no_log(backend: Backend) {
    let evictor = "port = 53\n[[limit]]\nname = 'other'\nport = 9\nper = 'source'\nrate = '1k/s'";
    let size = TableSize::new(*TableSize::RANGE.start()).unwrap();
    for algorithm in COUNTED {
        let scene =
            backend.scene_with(&(limit(algorithm, "10/h") + evictor), size, Clock::Scripted);
        assert_eq!(scene.send(&client().port(53), 7), 7);
        churn(&scene);
        assert_eq!(scene.drain(&client().port(53)), 3, "{algorithm}");
    }
}

fn a_cost_weighs_each_packet(backend: Backend) {
    for algorithm in ["token-bucket"].into_iter().chain(COUNTED) {
        let scene = backend.scene(&(limit(algorithm, "100/h") + "cost = 7"));
        assert_eq!(scene.drain(&client()), 14, "{algorithm}");
    }
}

fn a_source_that_overruns_is_banned_under_every_algorithm(backend: Backend) {
    for algorithm in ALGORITHMS {
        let scene = backend.scene(&(limit(algorithm, "3/s") + "ban = '1min'"));
        let polite = udp().from("192.0.2.2");
        for _ in 0..5 {
            assert_eq!(scene.send(&client(), 1) + scene.send(&polite, 1), 2);
            scene.advance(SECOND);
        }
        scene.send(&client(), 10);
        scene.advance(59 * SECOND);
        assert_eq!((scene.send(&client(), 1), scene.send(&polite, 1)), (0, 1), "{algorithm}");
        scene.advance(2 * SECOND);
        assert_eq!(scene.send(&client(), 1), 1, "{algorithm}");
    }
}
