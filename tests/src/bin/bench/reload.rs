//! Measures how long `limiter reload` takes, from the command's start to its end.

use std::time::Instant;

use anyhow::{Result, ensure};
use limiter_tests::daemon::Instance;

use crate::{
    packets::other_rules,
    score::{Score, Target::AtMost},
};

pub fn measure() -> Result<Vec<Score>> {
    let (host, rules) = (Instance::new(), other_rules(256)?);
    let _daemon = host.enforce(&rules);
    // Smaller bursts make the reload cap every bucket, and new names make it create every cell
    // array.
    let slower = rules.replace("100/s", "50/s");
    let renamed = slower.replace("name = 'r", "name = 'new");
    let mut scores = Vec::new();
    for (what, policy, changes) in
        [("with every limit's rate cut", slower, 192), ("all of them new", renamed, 512)]
    {
        let start = Instant::now();
        let reloaded = host.reload(&policy, "--json").json();
        let seconds = start.elapsed().as_secs_f64();
        ensure!(
            reloaded["changes"].as_array().map(Vec::len) == Some(changes),
            "not the reload meant: {reloaded}"
        );
        scores.push(Score::new(
            format!("reloading 256 rules, {what}"),
            String::new(),
            seconds,
            " s",
            AtMost(1.0),
        ));
    }
    Ok(scores)
}
