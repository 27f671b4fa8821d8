//! Logs when a rule starts and stops dropping. The number of lines is bounded under any flood.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use limiter_engine::report::{Tally, figures::counted};

/// An episode ends after this long without a drop, so a pulsing flood counts as one episode.
const QUIET_PERIOD: Duration = Duration::from_secs(10);
/// The most rules that one check names. The rest are only counted.
const MAX_LINES: usize = 8;

/// A span of time in which one rule keeps dropping.
struct Episode {
    began: Instant,
    last: Instant,
    packets: u64,
}

pub(super) struct DropLog {
    before: Tally,
    episodes: BTreeMap<(String, &'static str), Episode>,
}

impl DropLog {
    pub fn new(before: Tally) -> Self {
        Self { before, episodes: BTreeMap::new() }
    }

    /// Compares the counters with those of the last call, and returns the lines to log.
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
            let episode = self.episodes.entry((who.clone(), doing)).or_insert_with(|| {
                lines.push(format!("{who} started {doing}"));
                Episode { began: now, last: now, packets: 0 }
            });
            (episode.last, episode.packets) = (now, episode.packets + packets);
        }
        for ((who, doing), episode) in
            self.episodes.extract_if(.., |_, episode| now - episode.last >= QUIET_PERIOD)
        {
            let seconds = (episode.last - episode.began).as_secs() + 1;
            lines.push(format!(
                "{who} stopped {doing}: {} in {seconds}s",
                counted(episode.packets, "packet")
            ));
        }
        if lines.len() > MAX_LINES {
            let more = lines.len() - MAX_LINES;
            lines.truncate(MAX_LINES);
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
        let (mut log, start) = (DropLog::new(Tally::default()), Instant::now());
        let lines: Vec<_> = (0..100)
            .flat_map(|second| {
                let tally =
                    Tally { malformed: (second.min(60) / 5 + 1) * 1000, ..Tally::default() };
                log.observe(tally, start + Duration::from_secs(second))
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
