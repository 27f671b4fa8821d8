//! One policy on trial: its verdicts, and whom each of its rules refused.

use limiter_common::{
    decide::{Action, Reason, Verdict},
    layout::Cpu,
    packet::Packet,
};
use limiter_policy::RuleName;

use super::{
    batch::{Arrival, Original},
    ranking::{Ranking, Source},
};
use crate::{
    compile::{Compiled, Manifest, TableSize},
    model::Model,
    report::{
        Tally,
        replay::{HardestHit, Hit},
    },
};

/// Sources remembered for all rules together.
const SOURCES: usize = 1 << 19;

pub struct Trial {
    model: Model,
    has_begun: bool,
    cpu: Box<Cpu>,
    /// By slot. Each rule has its own, so that a flood against one hides nobody under another.
    refusals: Vec<Refusals>,
    malformed: Refusals,
}

struct Refusals {
    rule: Option<RuleName>,
    sources: Ranking<1>,
    dropped: String,
    would_drop: String,
}

impl Refusals {
    fn new(rule: Option<&RuleName>, room: usize) -> Self {
        let cause = rule.map_or("as malformed".into(), |rule| format!("by {rule}"));
        Self {
            rule: rule.cloned(),
            sources: Ranking::new(room),
            dropped: format!("dropped {cause}"),
            would_drop: format!("would be dropped {cause}"),
        }
    }
}

impl Trial {
    pub fn new(compiled: &Compiled, table_size: TableSize) -> Self {
        let model = Model::new(compiled, table_size, 0);
        let rules = &model.manifest.rules;
        let room = SOURCES / (rules.len() + 1);
        let slots = rules.iter().map(|rule| rule.slot + 1).max().unwrap_or(0);
        let name = |slot| rules.iter().find(|rule| rule.slot == slot).map(|rule| &rule.name);
        let refusals = (0..slots).map(|slot| Refusals::new(name(slot), room)).collect();
        Self {
            model,
            has_begun: false,
            cpu: Model::cpu(),
            refusals,
            malformed: Refusals::new(None, room),
        }
    }

    /// Prepares for a packet that is soon to be judged.
    #[inline]
    pub fn expect(&self, packet: &Packet) {
        self.model.prefetch(packet);
    }

    pub fn judge(&mut self, arrival: &Arrival, original: &Original) -> Verdict {
        self.model.set_time(arrival.time);
        if !self.has_begun {
            self.has_begun = true;
            self.model.stand_alone(original.record().stamp.min(i64::MAX as u64 / 2));
        }
        self.model.turn_calendars();
        self.cpu.desk.packet = arrival.packet;
        let verdict = self.model.decide_parsed(&mut self.cpu, original, arrival.parsed);
        if verdict.action != Action::Pass {
            if let Some(slot) = verdict.reason.slot() {
                let source = Source::of_packet(&arrival.packet);
                self.refusals[slot as usize].sources.count(source, 0);
            } else if let Some(source) = Source::of_record(&original.record()) {
                self.malformed.sources.count(source, 0);
            }
        }
        verdict
    }

    pub fn manifest(&self) -> &Manifest {
        &self.model.manifest
    }

    pub fn comment(&self, Verdict { action, reason, .. }: Verdict) -> &str {
        match action {
            Action::Drop => &self.refusals(reason).dropped,
            Action::WouldDrop => &self.refusals(reason).would_drop,
            _ => "",
        }
    }

    fn refusals(&self, reason: Reason) -> &Refusals {
        reason.slot().map_or(&self.malformed, |slot| &self.refusals[slot as usize])
    }

    pub fn tally(&self) -> Tally {
        Tally::of(&self.model.manifest, &self.model.switches, &self.cpu.counters)
    }

    /// For each rule that refused anybody, in the policy's order.
    pub fn hardest_hit(&self, top: usize) -> Vec<HardestHit> {
        let rules = self.manifest().written().map(|rule| &self.refusals[rule.slot as usize]);
        let list = |Refusals { rule, sources, .. }: &Refusals| {
            let ranked = sources.ranked(|[refused]| refused);
            let hit =
                |&(source, [refused]): &(Source, [u64; 1])| Hit { source: source.into(), refused };
            (sources.undercount() > 0 || !ranked.is_empty()).then(|| HardestHit {
                rule: rule.clone(),
                sources: sources.seen() as u64,
                undercount: sources.undercount(),
                top: ranked.iter().take(top).map(hit).collect(),
            })
        };
        rules.chain([&self.malformed]).filter_map(list).collect()
    }
}
