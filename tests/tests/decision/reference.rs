//! Compares the model's fixed-point buckets with a token bucket in exact arithmetic.

use std::time::Duration;

use fastrand::Rng;
use limiter_tests::scene::{Backend, Scene, rules::limit};

use crate::traffic::{SMALL_TABLE, v4, with_table};

const LONGEST_QUANTUM_NS: i128 = 16_384;

/// A rate of `amount` tokens in `period` nanoseconds. Credit is counted in tokens times the period,
/// which keeps it an integer.
#[derive(Debug)]
struct Rate {
    amount: i128,
    period: i128,
    bytes: bool,
}

/// Returns a random number, spread evenly over the orders of magnitude.
fn up_to(rng: &mut Rng, most: i128) -> i128 {
    ((most as f64).powf(rng.f64()) as i128).clamp(1, most)
}

impl Rate {
    fn random(rng: &mut Rng) -> Self {
        let (bytes, seconds) = (rng.bool(), [1, 1, 7, 60, 3600][rng.usize(..5)]);
        let amount = match bytes {
            true => seconds * 10 + up_to(rng, 50_000_000_000),
            false => up_to(rng, 1_000_000_000),
        };
        Self { amount, period: seconds * 1_000_000_000, bytes }
    }

    fn scene(&self, burst: i128) -> Scene {
        let (amount, seconds) = (self.amount, self.period / 1_000_000_000);
        let unit = if self.bytes { "B" } else { "" };
        let keys =
            format!("per = 'source'; rate = '{amount}{unit}/{seconds}s'; burst = '{burst}{unit}'");
        with_table(Backend::Core, &limit("it", &keys), SMALL_TABLE)
    }

    fn tokens(&self, length: usize) -> i128 {
        if self.bytes { length as i128 } else { 1 }
    }

    fn nanoseconds_for(&self, tokens: i128) -> i128 {
        (tokens * self.period + self.amount - 1) / self.amount
    }
}

fn advance(scene: &Scene, nanoseconds: i128) {
    scene.advance(Duration::from_nanos(nanoseconds as u64));
}

#[test]
fn verdicts_differ_from_an_exact_bucket_by_less_than_a_quantum() {
    let frames = [60, 61, 590, 1514, 9000].map(|length| v4().length(length).build());
    let mut verdicts = [0; 2];
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let rate = Rate::random(rng);
        let burst = rate.tokens(1514) - 1 + up_to(rng, 100 * rate.tokens(1514));
        let (scene, full) = (rate.scene(burst), burst * rate.period);
        let quantum = (rate.amount * LONGEST_QUANTUM_NS).min(rate.period);
        let mut credit = full;
        for _ in 0..3000 {
            let frame = &frames[rng.usize(..frames.len())];
            let cost = rate.tokens(frame.len()) * rate.period;
            let gap = match rng.u8(..200) {
                0 => up_to(rng, 2 * rate.nanoseconds_for(burst)),
                1..60 => 0,
                // This gap ends close to the instant at which the packet first fits.
                60..120 => {
                    ((cost - credit) / rate.amount + rng.i128(-2..=2) * up_to(rng, 40_000)).max(0)
                }
                _ => up_to(rng, rate.nanoseconds_for(rate.tokens(frame.len()))),
            };
            advance(&scene, gap);
            credit = full.min(credit + gap * rate.amount);
            let passed = scene.passes(frame);
            let error = if passed { cost - credit } else { credit - cost };
            assert!(error <= quantum, "seed {seed}: {rate:?}, burst {burst}, passed: {passed}");
            credit -= if passed { cost } else { 0 };
            verdicts[usize::from(passed)] += 1;
        }
    }
    assert!(verdicts.iter().all(|&count| count > 50_000), "{verdicts:?}");
}

#[test]
fn a_sender_paced_at_exactly_the_rate_is_never_dropped() {
    let frame = v4().length(1514).build();
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let rate = Rate::random(rng);
        let (cost, burst) = (rate.tokens(frame.len()), rng.i128(1..=2));
        let scene = rate.scene(burst * cost);
        advance(&scene, up_to(rng, 1 << 50));
        // Times are whole nanoseconds. A burst of one has no room for the jitter of rounding each.
        let due = |n| match burst {
            1 => n * rate.nanoseconds_for(cost),
            _ => rate.nanoseconds_for(n * cost),
        };
        for n in 0..3000 {
            assert!(scene.passes(&frame), "seed {seed}: {rate:?} dropped packet {n}");
            advance(&scene, due(n + 1) - due(n));
        }
    }
}
