//! Promise 1: a bucket admits at most its burst and its rate, and a busy sender gets that rate.

use std::time::{Duration, Instant};

use limiter_engine::compile::TableSize;
use limiter_tests::{
    on_both,
    scene::{Backend, Clock, Scene, cpus, rules::limit},
};

use crate::traffic::{SECOND, v4};

on_both!(the_bound_holds_from_one_an_hour_to_400_gigabits, the_bound_holds_after_years_idle);

const FRAME: usize = 1500;

/// Each element is a rate and a burst as written, and then the same in frames.
const RATES: [(&str, &str, f64, u64); 9] = [
    ("1/hour", "2", 1.0 / 3600.0, 2),
    ("5/10min", "7", 5.0 / 600.0, 7),
    ("20/s", "40", 20.0, 40),
    ("33333/s", "2", 33_333.0, 2),
    ("14.88M/s", "64", 14.88e6, 64),
    ("1G/s", "1000", 1e9, 1000),
    ("56kbit/s", "3000B", 7e3 / 1500.0, 2),
    ("200Mbit/s", "150kB", 25e6 / 1500.0, 100),
    ("400Gbit/s", "150kB", 50e9 / 1500.0, 100),
];

/// Returns a policy in which rate number `n` limits port `n`.
fn every_rate() -> String {
    let rule = |(port, (rate, burst, ..)): (usize, &(&str, &str, f64, u64))| {
        limit(rate, &format!("port = {port}; per = 'source'; rate = '{rate}'; burst = '{burst}'"))
    };
    RATES.iter().enumerate().map(rule).collect()
}

/// Every CPU moves the clock and drains the bucket, in steps too small for it to overflow.
fn keep_each_busy(scene: &Scene) {
    for (port, (name, _, rate, burst)) in (0..).zip(RATES) {
        let packet = v4().port(port).length(FRAME);
        assert_eq!(scene.drain(&packet), burst, "{name} starts with one burst");
        let step = (burst - 1) as f64 / (cpus() + 1) as f64;
        let (steps, start) = ((4000.0 / step) as u64 / cpus() + 1, scene.now());
        let step = Duration::from_secs_f64(step / rate);
        let busy = |_| {
            scene.advance(step);
            scene.drain(&packet)
        };
        let passed = scene.on_every_cpu(|_| (0..steps).map(busy).sum()) as f64;
        let earned = rate * (scene.now() - start).as_secs_f64();
        assert!(passed <= earned + 0.02, "{name}: {passed} passed of {earned} earned");
        assert!(passed >= earned * 0.999, "{name}: {passed} passed of {earned} earned");
    }
}

fn the_bound_holds_from_one_an_hour_to_400_gigabits(backend: Backend) {
    keep_each_busy(&backend.scene(&every_rate()));
}

fn the_bound_holds_after_years_idle(backend: Backend) {
    let scene = backend.scene(&every_rate());
    for port in 0..RATES.len() as u16 {
        scene.drain(&v4().port(port).length(FRAME));
    }
    scene.advance(SECOND * 86_400 * 365 * 7);
    keep_each_busy(&scene);
}

#[test]
fn the_bound_holds_in_every_span_under_a_coarse_tick() {
    let tick = Duration::from_millis(10);
    for (rate, burst) in [(1000, 2), (1000, 20), (1000, 41), (1000, 1000), (20, 2), (3000, 150)] {
        let policy = limit("all", &format!("per = 'total'; rate = '{rate}/s'; burst = {burst}"));
        let scene = Backend::Core.scene_with(&policy, TableSize::default(), Clock::Ticking(tick));
        let (rate, start) = (f64::from(rate), scene.now());
        let allowance = f64::from(burst) + rate * tick.as_secs_f64();
        // The worst span ends now, and starts where the sender was furthest behind the rate.
        let (mut passed, mut least_lead, mut earned) = (0.0, 0.0_f64, 0.0);
        for _ in 0..30_000 {
            earned = rate * (scene.now() - start).as_secs_f64();
            least_lead = least_lead.min(passed - earned);
            passed += scene.drain(&v4()) as f64;
            assert!(passed - earned - least_lead <= allowance, "{policy}");
            scene.advance(Duration::from_secs_f64(0.37 / rate));
        }
        assert!(
            passed - f64::from(burst) >= earned * 0.999 - rate * tick.as_secs_f64(),
            "{policy}"
        );
    }
}

#[test]
fn the_bound_holds_on_the_kernels_own_clocks() {
    const LONGEST_TICK: f64 = 0.01;
    let policy = limit("coarse", "port = 1; per = 'source'; rate = '2000/s'; burst = 200")
        + &limit("fine", "port = 2; per = 'source'; rate = '2000/s'; burst = 2");
    let scene = Backend::Kernel.scene_with(&policy, TableSize::default(), Clock::Real);
    for (port, burst, tick) in [(1, 200, LONGEST_TICK), (2, 2, 0.0001)] {
        let (packet, start) = (v4().port(port), Instant::now());
        // Each sender outlasts the burst, so this ends only if the clock refills the bucket.
        let passed = scene.on_every_cpu(|_| {
            let mut passed = 0;
            while passed < burst + 50 {
                assert!(start.elapsed() < 60 * SECOND, "the bucket does not refill");
                passed += scene.send(&packet, 100);
            }
            passed
        });
        let bound = burst as f64 + 2000.0 * (start.elapsed().as_secs_f64() + tick);
        assert!(passed as f64 <= bound, "{passed} passed on port {port}, over {bound}");
    }
}
