//! Counts one packet under its verdict.

use crate::{
    abi::{
        Action, Count, Counters, Host, LimitList, MAX_LIMITS, MatchedRules, Reason, RuleCounts,
        RuleFlags, Scratch, Verdict,
    },
    verifier::at_mut,
};

/// Adds one packet to this CPU's counters. The methods that take `self` count the verdict, tell the
/// observer, and return the verdict.
pub(crate) struct PacketCounter<'a, H> {
    pub host: &'a H,
    pub counters: &'a mut Counters,
    /// The frame's length in bytes.
    pub length: u32,
}

impl<H: Host> PacketCounter<'_, H> {
    /// Adds the packet to one counter of the rule in `slot`.
    #[inline(always)]
    pub fn add(&mut self, slot: u32, counter: impl Fn(&mut RuleCounts) -> &mut Count) {
        counter(at_mut(&mut self.counters.rules, slot as usize)).add(self.length);
    }

    #[inline(always)]
    pub fn add_matched(&mut self, matched: &MatchedRules) {
        for position in 0..MAX_LIMITS {
            if position as u64 >= matched.slot_count {
                break;
            }
            self.add(matched.slots[position].into(), |counts| &mut counts.matched);
        }
    }

    /// Counts the packet as admitted by the leased limits in a list. A host reports this as its demand,
    /// since `matched` includes the packets that other limits have dropped.
    #[inline(always)]
    pub fn add_admitted(&mut self, limits: &LimitList) {
        for position in 0..MAX_LIMITS {
            if !limits.has(position) {
                break;
            }
            let rule = limits.rule(self.host, position);
            if rule.flags & (RuleFlags::SCHEDULED | RuleFlags::PART) == RuleFlags::SCHEDULED {
                self.add(rule.slot, |counts| &mut counts.admitted);
            }
        }
    }

    #[inline(always)]
    pub fn pass(self, scratch: &mut Scratch, reason: Reason) -> Verdict {
        self.counters.totals.passed.add(self.length);
        self.finish(scratch, Action::Pass, reason)
    }

    /// Passes a packet that a muted rule has refused.
    #[inline(always)]
    pub fn would_drop(mut self, scratch: &mut Scratch, reason: Reason) -> Verdict {
        if let Some(slot) = reason.slot() {
            self.add(slot, |counts| &mut counts.would_drop);
        }
        self.counters.totals.would_drop.add(self.length);
        self.counters.totals.passed.add(self.length);
        self.finish(scratch, Action::WouldDrop, reason)
    }

    /// Drops a packet, unless all dropping is switched off.
    #[inline(always)]
    pub fn refuse(mut self, scratch: &mut Scratch, reason: Reason) -> Verdict {
        if self.host.switches().are_off(|| self.host.now()) {
            return self.would_drop(scratch, reason);
        }
        match reason {
            Reason::Denied(slot) | Reason::Limited(slot) => {
                self.add(slot, |counts| &mut counts.dropped)
            }
            Reason::BannedBy(slot) => {
                self.add(slot, |counts| &mut counts.banned);
                self.counters.totals.banned.add(self.length);
            }
            Reason::Challenged(slot) => {
                self.add(slot, |counts| &mut counts.dropped);
                self.add(slot, |counts| &mut counts.challenged);
                self.counters.totals.challenged.add(self.length);
            }
            Reason::Banned => self.counters.totals.banned.add(self.length),
            _ => self.counters.totals.malformed.add(self.length),
        }
        self.counters.totals.dropped.add(self.length);
        self.finish(scratch, Action::Drop, reason)
    }

    #[inline(always)]
    fn finish(self, scratch: &mut Scratch, action: Action, reason: Reason) -> Verdict {
        self.host.on_verdict(scratch, Verdict { action, reason });
        Verdict { action, reason }
    }
}
