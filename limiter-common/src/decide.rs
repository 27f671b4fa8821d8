//! The verdict on one frame, and the counters that record it.

use crate::{
    admit::admit,
    ban,
    classify::{classify, draw},
    frame::Frame,
    host::Host,
    layout::{Count, Counters, Cpu, Desk, Dry, MAX_LIMITS, PLAN_BITS, Plan, RuleCounts},
    opaque::{afresh, at, at_mut, opaque},
    packet::{Unjudged, parse},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Pass,
    Drop,
    /// Passes, though it was refused: the rule, or all dropping, is in shadow or disabled.
    WouldDrop,
}

/// Rules are named by their slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reason {
    /// Not IP, or neighbour discovery.
    Exempt,
    /// Every limit that it matched had room, or it matched none.
    Admitted,
    Allowed(u32),
    Malformed,
    Denied(u32),
    Limited(u32),
    /// By hand.
    Banned,
    BannedBy(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Verdict {
    pub action: Action,
    pub reason: Reason,
}

impl Reason {
    #[inline(always)]
    pub fn slot(self) -> Option<u32> {
        match self {
            Self::Allowed(slot)
            | Self::Denied(slot)
            | Self::Limited(slot)
            | Self::BannedBy(slot) => Some(slot),
            Self::Exempt | Self::Admitted | Self::Malformed | Self::Banned => None,
        }
    }
}

/// Parses, judges and counts a frame. `cpu.desk.packet` then holds what was parsed.
#[inline(always)]
pub fn decide(host: &impl Host, cpu: &mut Cpu, frame: &(impl Frame + ?Sized)) -> Verdict {
    let parsed = parse(frame, &mut cpu.desk.packet);
    conclude(host, cpu, frame, parsed)
}

/// [`decide`], for a caller that has parsed the frame into `cpu.desk.packet` itself.
#[inline(always)]
pub fn conclude(
    host: &impl Host,
    cpu: &mut Cpu,
    frame: &(impl Frame + ?Sized),
    parsed: Result<(), Unjudged>,
) -> Verdict {
    let Err(unjudged) = parsed else { return judge(host, afresh(cpu)) };
    let length = frame.length(usize::MAX) as u32;
    cpu.desk.packet.length = length;
    let ledger = Ledger { counters: &mut cpu.counters, length };
    match unjudged {
        Unjudged::Exempt => ledger.pass(Reason::Exempt),
        Unjudged::Malformed => ledger.refuse(host, Reason::Malformed),
    }
}

#[inline(always)]
fn judge(host: &impl Host, cpu: &mut Cpu) -> Verdict {
    let Cpu { desk, counters, plans, .. } = cpu;
    let mut ledger = Ledger { counters, length: desk.packet.length };
    let switches = host.switches();
    let banned = switches.banning != 0
        && host.bans().map_or(0, |bans| ban::manual(bans, &desk.packet)) > desk.now(host, 0);
    let Some(class) = classify(host, &desk.packet) else {
        return if banned {
            ledger.refuse(host, Reason::Banned)
        } else {
            ledger.pass(Reason::Admitted)
        };
    };

    let hash = (class[0] ^ class[1] << 10).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let plan = at_mut(plans, (hash >> (64 - PLAN_BITS)) as usize);
    if plan.class[0] != class[0] || plan.class[1] != class[1] || plan.epoch != switches.epoch {
        (plan.class, plan.epoch) = (class, switches.epoch);
        draw(host, &switches.muted, afresh(plan));
    }

    if banned && plan.filter != Plan::ALLOWED {
        return ledger.refuse(host, Reason::Banned);
    }

    for position in 0..MAX_LIMITS {
        if position as u64 >= plan.matches {
            break;
        }
        ledger.rule(plan.slots[position].into(), |counts| &mut counts.matched);
    }
    if plan.dry.refuses(host, desk) {
        return match plan.dry.flags & Dry::BANNED {
            0 => ledger.refuse(host, Reason::Limited(plan.dry.slot)),
            _ => ledger.refuse(host, Reason::BannedBy(plan.dry.slot)),
        };
    }
    match plan.filter {
        Plan::ALLOWED => ledger.pass(Reason::Allowed(plan.filter_slot)),
        Plan::DENIED => ledger.refuse(host, Reason::Denied(plan.filter_slot)),
        _ => limit(host, afresh(desk), afresh(plan), ledger),
    }
}

/// Muted rules see only what the enforced ones pass, and act among themselves as they would if
/// they were enforced. What they count is then what enforcing them would drop.
#[inline(always)]
fn limit(host: &impl Host, desk: &mut Desk, plan: &mut Plan, mut ledger: Ledger) -> Verdict {
    // A loop that the optimiser cannot unroll keeps `admit` in the program once.
    for round in 0..opaque(2) {
        let (muted, limits) = (round > 0, at(&plan.limits, round));
        if muted && plan.filter == Plan::MUTED_DENY {
            ledger.rule(plan.filter_slot, |counts| &mut counts.matched);
            return ledger.spare(Reason::Denied(plan.filter_slot));
        }
        if let Err(refusal) = admit(host, desk, limits) {
            let slot = refusal.slot(host, limits);
            let reason =
                if refusal.is_ban() { Reason::BannedBy(slot) } else { Reason::Limited(slot) };
            refusal.punish(host, desk, limits);
            if refusal.raced {
                ledger.counters.totals.raced.add(ledger.length);
            }
            if muted {
                return ledger.spare(reason);
            }
            refusal.remember(host, desk, limits, &mut plan.dry);
            return ledger.refuse(host, reason);
        }
    }
    ledger.pass(Reason::Admitted)
}

/// Counts one packet.
struct Ledger<'a> {
    counters: &'a mut Counters,
    length: u32,
}

impl Ledger<'_> {
    #[inline(always)]
    fn rule(&mut self, slot: u32, counter: impl Fn(&mut RuleCounts) -> &mut Count) {
        counter(at_mut(&mut self.counters.rules, slot as usize)).add(self.length);
    }

    #[inline(always)]
    fn pass(self, reason: Reason) -> Verdict {
        self.counters.totals.passed.add(self.length);
        Verdict { action: Action::Pass, reason }
    }

    #[inline(always)]
    fn spare(mut self, reason: Reason) -> Verdict {
        if let Some(slot) = reason.slot() {
            self.rule(slot, |counts| &mut counts.would_drop);
        }
        self.counters.totals.would_drop.add(self.length);
        Verdict { action: Action::WouldDrop, ..self.pass(reason) }
    }

    #[inline(always)]
    fn refuse(mut self, host: &impl Host, reason: Reason) -> Verdict {
        if host.switches().are_off(|| host.now()) {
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
            Reason::Banned => self.counters.totals.banned.add(self.length),
            _ => self.counters.totals.malformed.add(self.length),
        }
        self.counters.totals.dropped.add(self.length);
        Verdict { action: Action::Drop, reason }
    }
}
