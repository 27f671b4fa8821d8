//! Measures what it costs to drop many sources that are each over their own limit.

use anyhow::{Result, ensure};

use crate::{
    packets::{query, three_limits},
    rig::{Baseline, DROP, Floors, Limiter, Trial},
    score::{Score, Target::AtMost},
};

const ROUNDS: usize = 15;
const PACKETS: u32 = 1_000_000;

pub fn measure() -> Result<Vec<Score>> {
    [16, 4096].into_iter().map(against_textbook).collect()
}

fn against_textbook(bots: u32) -> Result<Score> {
    let limiter = Limiter::load(three_limits(["20", "1k", "500k"]).parse()?)?;
    let (floor, textbook) = (Baseline::load("floor")?, Baseline::load("textbook")?);
    let mut floors = Floors::new(&floor, &query())?;
    let mut ours = Trial::forged(&limiter.program, &query(), bots.into())?;
    let mut theirs = Trial::forged(textbook.program(), &query(), bots.into())?;
    let dropped = || anyhow::Ok(limiter.tally()?.rule("source").map_or(0, |rule| rule.dropped));

    // The bots earn tokens while the other trials run, so each round first uses those up.
    let drain = |trial: &mut Trial| {
        let best = trial.best;
        trial.run(100 * bots).map(|_| trial.best = best)
    };
    let mut most_dropped = 0;
    for _ in 0..ROUNDS {
        floors.bare.run(PACKETS)?;
        floors.forged.run(PACKETS)?;
        drain(&mut theirs)?;
        theirs.run(PACKETS)?;
        drain(&mut ours)?;
        let before = dropped()?;
        ours.run(PACKETS)?;
        most_dropped = most_dropped.max(dropped()? - before);
    }
    ensure!(
        most_dropped >= u64::from(PACKETS / 100 * 98) && theirs.verdict == DROP,
        "the limits on sources did not drop the flood: {}",
        limiter.tally()?
    );
    let workload = format!("{bots} sources, each over its limit / textbook");
    Ok(Score::ratio(&workload, floors.unforged(&ours), floors.unforged(&theirs), AtMost(1.0)))
}
