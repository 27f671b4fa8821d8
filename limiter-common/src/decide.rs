//! The verdict on one frame, and the counters that record it.

use crate::{
    admit::admit,
    classify::Rows,
    frame::Frame,
    host::Host,
    layout::{Counters, Cpu, MAX_LIMITS, MAX_WORDS, RuleCounts, seat},
    opaque::{afresh, at, at_mut},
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
            Self::Allowed(slot) | Self::Denied(slot) | Self::Limited(slot) => Some(slot),
            Self::Exempt | Self::Admitted | Self::Malformed => None,
        }
    }
}

/// Parses, judges and counts a frame. `cpu.packet` then holds what was parsed.
#[inline(always)]
pub fn decide(host: &impl Host, cpu: &mut Cpu, frame: &(impl Frame + ?Sized)) -> Verdict {
    let parsed = parse(frame, &mut cpu.packet);
    conclude(host, cpu, frame, parsed)
}

/// [`decide`], for a caller that has parsed the frame into `cpu.packet` itself.
#[inline(always)]
pub fn conclude(
    host: &impl Host,
    cpu: &mut Cpu,
    frame: &(impl Frame + ?Sized),
    parsed: Result<(), Unjudged>,
) -> Verdict {
    let Err(unjudged) = parsed else { return judge(host, afresh(cpu)) };
    cpu.packet.length = frame.length(usize::MAX) as u32;
    match unjudged {
        Unjudged::Exempt => pass(cpu, Reason::Exempt),
        Unjudged::Malformed => refuse(host, cpu, Reason::Malformed, false),
    }
}

#[inline(always)]
fn judge(host: &impl Host, cpu: &mut Cpu) -> Verdict {
    let Some(rows) = Rows::of(host, &cpu.packet) else { return pass(cpu, Reason::Admitted) };
    let (tables, length) = (host.tables(), cpu.packet.length);
    let slot_at = |word, bits| at(&tables.rules, seat(word, bits)).slot;
    let mut muted_deny = None;
    cpu.claims[0].count = 0;
    cpu.claims[1].count = 0;

    for word in 0..host.words().min(MAX_WORDS) {
        let mut bits = rows.matched(host, word);
        if bits == 0 {
            continue;
        }
        let muted = host.switches().muted[word];
        let filters = bits & tables.filters[word];
        if filters != 0 {
            if filters & !muted != 0 {
                let slot = slot_at(word, filters & !muted);
                counts(&mut cpu.counters, slot).matched.add(length);
                return match filters & tables.allows[word] {
                    0 => refuse(host, cpu, Reason::Denied(slot), false),
                    _ => pass(cpu, Reason::Allowed(slot)),
                };
            }
            muted_deny = muted_deny.or(Some(slot_at(word, filters)));
            bits &= !filters;
        }
        for _ in 0..host.depth().min(MAX_LIMITS) {
            if bits == 0 {
                break;
            }
            counts(&mut cpu.counters, slot_at(word, bits)).matched.add(length);
            let rest = bits & (bits - 1);
            let claims = &mut cpu.claims[usize::from((bits ^ rest) & muted != 0)];
            at_mut(&mut claims.claims, claims.count as usize).seat = seat(word, bits) as u64;
            claims.count = claims.count.wrapping_add(1);
            bits = rest;
        }
    }

    // Muted rules see only what the enforced ones pass, and act among themselves as they would if
    // they were enforced. What they count is then what enforcing them would drop.
    for muted in [false, true] {
        let cpu = afresh(cpu);
        if muted && let Some(slot) = muted_deny {
            counts(&mut cpu.counters, slot).matched.add(length);
            return refuse(host, cpu, Reason::Denied(slot), true);
        }
        if let Err(refusal) =
            admit(host, &mut cpu.memory, &cpu.packet, &mut cpu.claims[usize::from(muted)])
        {
            if refusal.raced {
                cpu.counters.totals.raced.add(length);
            }
            return refuse(host, cpu, Reason::Limited(refusal.slot), muted);
        }
    }
    pass(cpu, Reason::Admitted)
}

#[inline(always)]
fn counts(counters: &mut Counters, slot: u32) -> &mut RuleCounts {
    at_mut(&mut counters.rules, slot as usize)
}

#[inline(always)]
fn pass(cpu: &mut Cpu, reason: Reason) -> Verdict {
    cpu.counters.totals.passed.add(cpu.packet.length);
    Verdict { action: Action::Pass, reason }
}

#[inline(always)]
fn refuse(host: &impl Host, cpu: &mut Cpu, reason: Reason, muted: bool) -> Verdict {
    let (counters, length) = (&mut cpu.counters, cpu.packet.length);
    if muted || host.switches().off != 0 {
        if let Some(slot) = reason.slot() {
            counts(counters, slot).would_drop.add(length);
        }
        counters.totals.would_drop.add(length);
        counters.totals.passed.add(length);
        return Verdict { action: Action::WouldDrop, reason };
    }
    match reason.slot() {
        Some(slot) => counts(counters, slot).dropped.add(length),
        None => counters.totals.malformed.add(length),
    }
    counters.totals.dropped.add(length);
    Verdict { action: Action::Drop, reason }
}
