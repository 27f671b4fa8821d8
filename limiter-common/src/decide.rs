//! The verdict on one frame, and the counters that record it.

use crate::{
    classify::classify,
    frame::Frame,
    host::Host,
    known,
    layout::{
        ASKS_KNOWN, ASKS_SOCKET, Cpu, Desk, Dry, Field, MAX_LIMITS, PLAN_BITS, Plan, Refusal, Rule,
        Socket, Standing,
    },
    ledger::Ledger,
    opaque::{afresh, at_mut, opaque},
    packet::Unjudged,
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
    /// Over this limit, and to be answered with `desk.cookie`.
    Challenged(u32),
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
            | Self::BannedBy(slot)
            | Self::Challenged(slot) => Some(slot),
            Self::Exempt | Self::Admitted | Self::Malformed | Self::Banned => None,
        }
    }
}

/// No slot. A `None` would leave its register unset, which the verifier refuses to see copied.
const NOBODY: u32 = u32::MAX;

/// Judges and counts a frame that has been `parsed` into `cpu.desk.packet`.
#[inline(always)]
pub fn decide(
    host: &impl Host,
    cpu: &mut Cpu,
    frame: &(impl Frame + ?Sized),
    parsed: Result<(), Unjudged>,
) -> Verdict {
    let Err(unjudged) = parsed else { return judge(host, afresh(cpu)) };
    let length = frame.length(usize::MAX) as u32;
    cpu.desk.packet.length = length;
    let ledger = Ledger { host, samples: &mut cpu.samples, counters: &mut cpu.counters, length };
    match unjudged {
        Unjudged::Exempt => ledger.pass(Reason::Exempt),
        Unjudged::Malformed => ledger.refuse(Reason::Malformed),
    }
}

#[inline(always)]
fn judge<H: Host>(host: &H, cpu: &mut Cpu) -> Verdict {
    let Cpu { desk, counters, plans, samples, .. } = cpu;
    let mut ledger = Ledger { host, samples, counters, length: desk.packet.length };
    let switches = host.switches();
    let banned = switches.banning != 0 && host.is_banned(desk);
    if host.uses(Field::Learning) && !banned {
        host.watch_handshakes(desk);
    }
    let now = if host.uses(Field::Learning) { desk.now(host, 0) } else { 0 };
    // Left to itself, the optimiser would make the closure one function for all the full builds.
    let class = classify(
        host,
        &desk.packet,
        #[inline(always)]
        |asks| Standing {
            socket: if asks & ASKS_SOCKET != 0 { host.socket(&desk.packet) } else { Socket::Open },
            known: asks & ASKS_KNOWN != 0 && known::is_known(host, &desk.packet, now),
        },
    );
    let Some(class) = class else {
        return if banned { ledger.refuse(Reason::Banned) } else { ledger.pass(Reason::Admitted) };
    };

    let hash = (class[0] ^ class[1] << 10 ^ class[2] << 5).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let index = hash >> (64 - PLAN_BITS);
    if host.uses(Field::Reject) || host.uses(Field::Mark) {
        desk.plan = index as u32;
    }
    let plan = at_mut(plans, index as usize);
    if plan.class[0] != class[0]
        || plan.epoch != switches.epoch
        || H::BUILT_FOR != Field::COMMON && (plan.class[1] != class[1] || plan.class[2] != class[2])
    {
        (plan.class, plan.epoch) = (class, switches.epoch);
        host.draw(plan);
    }

    if banned && plan.filter != Plan::ALLOWED {
        return ledger.refuse(Reason::Banned);
    }

    for position in 0..MAX_LIMITS {
        if position as u64 >= plan.matches {
            break;
        }
        ledger.rule(plan.slots[position].into(), |counts| &mut counts.matched);
    }
    let mut challenger = NOBODY;
    if plan.dry.refuses(host, desk) {
        let Dry { slot, flags, .. } = plan.dry;
        if flags & Dry::BANNED != 0 {
            return ledger.refuse(Reason::BannedBy(slot));
        }
        if !challenges(host, flags) {
            return ledger.refuse(Reason::Limited(slot));
        }
        challenger = slot;
    }
    match plan.filter {
        Plan::ALLOWED => ledger.pass(Reason::Allowed(plan.filter_slot)),
        Plan::DENIED => ledger.refuse(Reason::Denied(plan.filter_slot)),
        _ => limit(host, afresh(desk), afresh(plan), ledger, challenger),
    }
}

#[inline(always)]
fn challenges(host: &impl Host, flags: u32) -> bool {
    host.uses(Field::Challenge)
        && flags & Rule::CHALLENGES != 0
        && !host.switches().are_off(|| host.now())
}

/// The enforced limits come first. Then one of two things follows.
///
/// A SYN that a `challenger` refused may still become a connection, so it pays the limits on
/// its source, on SYNs and on answers. Otherwise the muted rules have their turn. They act among
/// themselves as they would if enforced, so what they count is what enforcing them would drop.
#[inline(always)]
fn limit(
    host: &impl Host,
    desk: &mut Desk,
    plan: &mut Plan,
    mut ledger: Ledger<impl Host>,
    mut challenger: u32,
) -> Verdict {
    // A loop that the optimiser cannot unroll keeps what follows in the program once.
    for round in 0..opaque(2) {
        let list = if challenger != NOBODY { Plan::CHALLENGED } else { opaque(round) % 2 };
        if host.uses(Field::Mark) && list == Plan::MUTED {
            desk.may_mark = plan.flags as u32 & Rule::MARKS;
        }
        if list == Plan::MUTED && plan.filter == Plan::MUTED_DENY {
            ledger.rule(plan.filter_slot, |counts| &mut counts.matched);
            return ledger.spare(Reason::Denied(plan.filter_slot));
        }
        let limits = &plan.limits[list];
        if host.uses(Field::Stake) && plan.flags & u64::from(Rule::STAKED) != 0 {
            host.stake_all(desk, limits);
        }
        if limits.count == 0 || host.admit(desk, plan, list) {
            if host.uses(Field::Lease) {
                ledger.admitted(&plan.limits[list]);
            }
            if challenger == NOBODY {
                continue;
            }
            let Some(cookie) = host.cookie(&desk.packet) else {
                return ledger.refuse(Reason::Limited(challenger));
            };
            desk.cookie = cookie;
            return ledger.refuse(Reason::Challenged(challenger));
        }

        let Refusal { slot, flags, raced } = desk.refusal;
        let is_ban = flags & Dry::BANNED != 0;
        let reason = if is_ban { Reason::BannedBy(slot) } else { Reason::Limited(slot) };
        if raced != 0 {
            ledger.counters.totals.raced.add(ledger.length);
        }
        if list == Plan::MUTED {
            return ledger.spare(reason);
        }
        if is_ban || !challenges(host, flags) {
            return ledger.refuse(reason);
        }
        challenger = slot;
    }
    if host.uses(Field::Learning) && plan.flags & u64::from(Rule::RESERVES) != 0 {
        host.sight(desk);
    }
    ledger.pass(Reason::Admitted)
}
