//! Says when a rule starts and stops dropping, in a number of lines that no flood can raise.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use limiter_engine::report::{Tally, figures::counted};

/// A rule has stopped once it has dropped nothing for this long, so a pulsing flood is one spell.
const CALM: Duration = Duration::from_secs(10);
/// More rules than this starting or stopping at once are counted, not named.
const MOST_LINES: usize = 8;

struct Spell {
    began: Instant,
    last: Instant,
    packets: u64,
}

pub struct Activity {
    before: Tally,
    spells: BTreeMap<(String, &'static str), Spell>,
}

impl Activity {
    pub fn new(before: Tally) -> Self {
        Self { before, spells: BTreeMap::new() }
    }

    /// The lines to log.
    pub fn observe(&mut self, tally: Tally, now: Instant) -> Vec<String> {
        let recent = tally.since(&self.before);
        self.before = tally;
        let rules = recent.rules.iter().flat_map(|rule| {
            let name = format!("rule \"{}\"", rule.name);
            [
                (name.clone(), "dropping", rule.dropped + rule.banned),
                (name, "counting would-be drops", rule.would_drop),
            ]
        });
        let others = [("the parser".into(), "dropping malformed packets", recent.malformed)];

        let mut lines = Vec::new();
        for (who, doing, packets) in rules.chain(others).filter(|(.., packets)| *packets > 0) {
            let spell = self.spells.entry((who.clone(), doing)).or_insert_with(|| {
                lines.push(format!("{who} started {doing}"));
                Spell { began: now, last: now, packets: 0 }
            });
            (spell.last, spell.packets) = (now, spell.packets + packets);
        }
        for ((who, doing), spell) in self.spells.extract_if(.., |_, spell| now - spell.last >= CALM)
        {
            let seconds = (spell.last - spell.began).as_secs() + 1;
            lines.push(format!(
                "{who} stopped {doing}: {} in {seconds}s",
                counted(spell.packets, "packet")
            ));
        }
        if lines.len() > MOST_LINES {
            let more = lines.len() - MOST_LINES;
            lines.truncate(MOST_LINES);
            lines
                .push(format!("{more} more started or stopped; `limiter status` shows every rule"));
        }
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pulsing_flood_is_one_line_when_it_starts_and_one_when_it_stops() {
        let (mut activity, start) = (Activity::new(Tally::default()), Instant::now());
        let lines: Vec<_> = (0..100)
            .flat_map(|second| {
                let tally =
                    Tally { malformed: (second.min(60) / 5 + 1) * 1000, ..Tally::default() };
                activity
                    .observe(tally, start + Duration::from_secs(second))
                    .into_iter()
                    .map(move |line| format!("{second}: {line}"))
            })
            .collect();
        assert_eq!(
            lines,
            [
                "0: the parser started dropping malformed packets",
                "70: the parser stopped dropping malformed packets: 13,000 packets in 61s",
            ]
        );
    }
}
