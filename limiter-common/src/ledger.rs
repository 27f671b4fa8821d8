//! Counts one packet, and gives its verdict.

use crate::{
    decide::{Action, Reason, Verdict},
    host::Host,
    layout::{Count, Counters, Limits, MAX_LIMITS, Rule, RuleCounts},
    opaque::at_mut,
    sample::Samples,
};

pub struct Ledger<'a, H> {
    pub host: &'a H,
    pub samples: &'a mut Samples,
    pub counters: &'a mut Counters,
    pub length: u32,
}

impl<H: Host> Ledger<'_, H> {
    #[inline(always)]
    fn close(self, action: Action, reason: Reason) -> Verdict {
        self.host.observe(self.samples, Verdict { action, reason });
        Verdict { action, reason }
    }

    #[inline(always)]
    pub fn rule(&mut self, slot: u32, counter: impl Fn(&mut RuleCounts) -> &mut Count) {
        counter(at_mut(&mut self.counters.rules, slot as usize)).add(self.length);
    }

    /// What was matched overstates a host's demand by all that other limits have dropped.
    #[inline(always)]
    pub fn admitted(&mut self, limits: &Limits) {
        for position in 0..MAX_LIMITS {
            if !limits.has(position) {
                break;
            }
            let rule = limits.rule(self.host, position);
            if rule.flags & (Rule::SCHEDULED | Rule::PART) == Rule::SCHEDULED {
                self.rule(rule.slot, |counts| &mut counts.admitted);
            }
        }
    }

    #[inline(always)]
    pub fn pass(self, reason: Reason) -> Verdict {
        self.counters.totals.passed.add(self.length);
        self.close(Action::Pass, reason)
    }

    #[inline(always)]
    pub fn spare(mut self, reason: Reason) -> Verdict {
        if let Some(slot) = reason.slot() {
            self.rule(slot, |counts| &mut counts.would_drop);
        }
        self.counters.totals.would_drop.add(self.length);
        self.counters.totals.passed.add(self.length);
        self.close(Action::WouldDrop, reason)
    }

    #[inline(always)]
    pub fn refuse(mut self, reason: Reason) -> Verdict {
        if self.host.switches().are_off(|| self.host.now()) {
            return self.spare(reason);
        }
        match reason {
            Reason::Denied(slot) | Reason::Limited(slot) => {
                self.rule(slot, |counts| &mut counts.dropped)
            }
            Reason::BannedBy(slot) => {
                self.rule(slot, |counts| &mut counts.banned);
                self.counters.totals.banned.add(self.length);
            }
            Reason::Challenged(slot) => {
                self.rule(slot, |counts| &mut counts.dropped);
                self.rule(slot, |counts| &mut counts.challenged);
                self.counters.totals.challenged.add(self.length);
            }
            Reason::Banned => self.counters.totals.banned.add(self.length),
            _ => self.counters.totals.malformed.add(self.length),
        }
        self.counters.totals.dropped.add(self.length);
        self.close(Action::Drop, reason)
    }
}
