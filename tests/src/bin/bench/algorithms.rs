//! Measures what each algorithm costs a packet, and how far a sliding window is from the exact
//! count.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Result, ensure};
use limiter_tests::scene::{Backend, rules::limit};

use crate::{
    packets::{dropped_by, query},
    rig::{Limiter, Trial, interleave},
    score::{Score, Target},
};

const ALGORITHMS: [&str; 5] =
    ["token-bucket", "leaky-bucket", "fixed-window", "sliding-window", "sliding-log"];

pub fn measure() -> Result<Vec<Score>> {
    let mut scores = costs("dropping", &ALGORITHMS, "5/s", false)?;
    let roomy = ["token-bucket", "fixed-window", "sliding-window"];
    scores.extend(costs("passing", &roomy, "500M/s", true)?);
    for (name, load, train) in [
        ("steady at the limit", 1.0, 1),
        ("steady at twice it", 2.0, 1),
        ("in bursts of 50", 1.0, 50),
    ] {
        scores.extend(error(name, load, train));
    }
    Ok(scores)
}

fn policy(algorithm: &str, rate: &str) -> String {
    limit("it", &format!("per = 'source'; algorithm = '{algorithm}'; rate = '{rate}'"))
}

fn costs(doing: &str, algorithms: &[&str], rate: &str, passes: bool) -> Result<Vec<Score>> {
    let load = |algorithm: &&str| Limiter::load(policy(algorithm, rate).parse()?);
    let limiters = algorithms.iter().map(load).collect::<Result<Vec<_>>>()?;
    let mut trials: Vec<_> = limiters.iter().map(|it| Trial::new(&it.program, &query())).collect();
    interleave(&mut Vec::from_iter(&mut trials))?;
    for (limiter, trial) in limiters.iter().zip(&trials) {
        let tally = limiter.tally()?;
        match passes {
            true => ensure!(tally.rules[0].matched == trial.sent && tally.dropped == 0, "{tally}"),
            false => dropped_by(&tally, "it", trial)?,
        }
    }
    let score = |(algorithm, trial): (&&str, &Trial)| {
        let workload = format!("{doing}: {algorithm} / token-bucket");
        Score::ratio(workload, trial.best, trials[0].best, Target::None)
    };
    Ok(algorithms.iter().zip(&trials).skip(1).map(score).collect())
}

/// Offers `load` times 100 packets a second to a limit of 100 a second, in trains that arrive at
/// random.
fn error(traffic: &str, load: f64, train: u64) -> [Score; 2] {
    const AMOUNT: usize = 100;
    const PERIOD: Duration = Duration::from_secs(1);
    let scene = Backend::Core.scene(&policy("sliding-window", "100/s"));
    let mut rng = fastrand::Rng::with_seed(1);
    let (mut admitted, mut exact) = (VecDeque::new(), VecDeque::new());
    let (mut passed, mut passed_exactly, mut fullest) = (0, 0, 0);
    for _ in 0..1_000_000 / train {
        let mean_gap = train as f64 / (AMOUNT as f64 * load);
        scene.advance(PERIOD.mul_f64(-(1.0 - rng.f64()).ln() * mean_gap));
        let now = scene.now();
        for log in [&mut admitted, &mut exact] {
            while log.pop_front_if(|time| *time + PERIOD <= now).is_some() {}
        }
        let (ours, room) = (scene.send(&query(), train), train.min((AMOUNT - exact.len()) as u64));
        admitted.extend((0..ours).map(|_| now));
        exact.extend((0..room).map(|_| now));
        (passed, passed_exactly) = (passed + ours, passed_exactly + room);
        fullest = fullest.max(admitted.len());
    }
    let score = |what: &str, ours: f64, exact: f64| {
        let workload = format!("sliding window, {traffic}: {what}");
        Score::new(workload, format!("{ours} / {exact}"), ours / exact, "×", Target::None)
    };
    [
        score("passed / an exact log", passed as f64, passed_exactly as f64),
        score("fullest second / limit", fullest as f64, AMOUNT as f64),
    ]
}
