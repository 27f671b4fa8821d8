//! What follows a verdict: a refused packet may be answered or sent elsewhere, and one that passes
//! may be marked.
//!
//! None of this can change whether a packet reaches the host, so the decision knows nothing of it.

use bytemuck::{Pod, Zeroable};

use crate::{
    answer::Draft,
    decide::{Action, Reason, Verdict},
    edit::{Edit, Unsent, set_dscp},
    frame::Frame,
    host::Host,
    layout::{Counters, Cpu, Field, Limits, Plan},
    ledger::Ledger,
    opaque::{afresh, at, at_mut, opaque},
    packet::Packet,
};

/// The interfaces that one policy can redirect to.
pub const MAX_EXITS: usize = 8;

/// What a rule does with the packets that it refuses.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Treatment {
    pub action: u8,
    pub dscp: u8,
    /// Its place among the [`Exit`]s.
    pub exit: u8,
    /// Not zero if a redirected frame is addressed to `mac`.
    pub readdress: u8,
    pub mac: [u8; 6],
    /// The seats of the limits on its answers, from narrow to wide.
    pub answers: [u16; 2],
    pub _padding: u16,
}

impl Treatment {
    pub const REJECT: u8 = 1;
    pub const REDIRECT: u8 = 2;

    #[inline(always)]
    pub fn limits_on_answers(&self) -> Limits {
        let [narrow, wide] = self.answers;
        Limits { count: 2, seats: [narrow, wide, 0, 0, 0, 0, 0, 0] }
    }
}

/// An interface that packets are redirected to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Exit {
    pub interface: u32,
    /// Not zero while there is no such interface.
    pub gone: u32,
    pub mac: [u8; 6],
    pub _padding: u16,
}

/// Packets, by what followed their verdicts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Outcomes {
    /// These two are also counted as dropped.
    pub rejected: u64,
    pub redirected: u64,
    /// These two are also counted as passed.
    pub marked: u64,
    pub would_mark: u64,
}

/// What is left to do to a frame. Rules are named by their slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sequel {
    Pass,
    Drop,
    Challenge,
    Reject(u32),
    Redirect(u32),
    /// The first of the plan's lists of markers that had no room, or zero.
    Mark(usize),
}

impl Verdict {
    /// Pays the limits on rejections, or those that mark. This is apart from the work on the frame
    /// so that the two do not share the stack. `may_reject` is [`Draft::may_reject`].
    #[inline(always)]
    pub fn sequel(
        self,
        host: &impl Host,
        cpu: &mut Cpu,
        may_reject: impl FnOnce(&mut Draft, &Packet) -> bool,
    ) -> Sequel {
        match (self.action, self.reason) {
            (Action::Drop, Reason::Challenged(_)) if host.uses(Field::Challenge) => {
                Sequel::Challenge
            }
            (Action::Drop, Reason::Limited(slot) | Reason::Denied(slot))
                if host.uses(Field::Reject) || host.uses(Field::Redirect) =>
            {
                turn_away(host, afresh(cpu), slot, may_reject)
            }
            (Action::Drop, _) => Sequel::Drop,
            _ if host.uses(Field::Mark) && cpu.desk.may_mark != 0 => pay_markers(host, afresh(cpu)),
            _ => Sequel::Pass,
        }
    }
}

#[inline(always)]
fn turn_away(
    host: &impl Host,
    Cpu { desk, draft, plans, .. }: &mut Cpu,
    slot: u32,
    may_reject: impl FnOnce(&mut Draft, &Packet) -> bool,
) -> Sequel {
    match treatment(host, slot).action {
        Treatment::REJECT if host.uses(Field::Reject) && may_reject(draft, &desk.packet) => {
            let plan = at_mut(plans, desk.plan as usize);
            plan.limits[Plan::ANSWERING] = treatment(host, slot).limits_on_answers();
            if host.admit(desk, plan, Plan::ANSWERING) {
                Sequel::Reject(slot)
            } else {
                Sequel::Drop
            }
        }
        Treatment::REDIRECT if host.uses(Field::Redirect) => Sequel::Redirect(slot),
        _ => Sequel::Drop,
    }
}

/// For a packet that has paid the limits that drop. As there, the muted ones see only what the
/// enforced ones admit.
#[inline(always)]
fn pay_markers(host: &impl Host, cpu: &mut Cpu) -> Sequel {
    // A loop that the optimiser cannot unroll keeps what follows in the program once.
    for round in 0..opaque(2) {
        let Cpu { desk, plans, .. } = afresh(cpu);
        let (plan, list) = (at_mut(plans, desk.plan as usize), Plan::MARKING + opaque(round) % 2);
        if host.uses(Field::Stake) {
            host.stake_all(desk, &plan.limits[list]);
        }
        if !host.admit(desk, plan, list) {
            return Sequel::Mark(list);
        }
    }
    Sequel::Mark(0)
}

/// This and the next tell whether the frame has become its answer.
#[inline(always)]
pub fn challenge(cpu: &mut Cpu, frame: &mut impl Edit) -> bool {
    cpu.draft.challenge(frame, &cpu.desk.packet, cpu.desk.cookie)
}

#[inline(always)]
pub fn reject(cpu: &mut Cpu, frame: &mut impl Edit, slot: u32) -> bool {
    let answered = cpu.draft.reject(frame, &cpu.desk.packet);
    if answered {
        count(&mut cpu.counters, slot, |outcomes| &mut outcomes.rejected);
    }
    answered
}

/// Returns the index of the interface that the frame is ready for.
#[inline(always)]
pub fn redirect(host: &impl Host, cpu: &mut Cpu, frame: &mut impl Edit, slot: u32) -> Option<u32> {
    let Treatment { exit, readdress, mac, .. } = treatment(host, slot);
    let exit = at(&host.switches().exits, usize::from(*exit));
    // Under its sender's address, the frame would teach a switch a wrong way to that sender.
    let addressed = *readdress == 0 || frame.store(0, mac) && frame.store(6, &exit.mac);
    (addressed && exit.gone == 0).then(|| {
        count(&mut cpu.counters, slot, |outcomes| &mut outcomes.redirected);
        exit.interface
    })
}

#[inline(always)]
pub fn mark(host: &impl Host, cpu: &mut Cpu, frame: &mut impl Edit, dry_list: usize) {
    let Cpu { desk, plans, counters, samples, .. } = cpu;
    desk.may_mark = 0;
    // It passes either way, and so is part of the demand for a lease.
    if host.uses(Field::Lease) {
        let (plan, length) = (at(plans, desk.plan as usize), desk.packet.length);
        let mut ledger = Ledger { host, samples, counters, length };
        ledger.admitted(&plan.limits[Plan::MARKING]);
        ledger.admitted(&plan.limits[Plan::MUTED_MARKING]);
    }
    let slot = desk.refusal.slot;
    if dry_list == Plan::MARKING && !host.switches().are_off(|| host.now()) {
        if set_dscp(frame, &desk.packet, treatment(host, slot).dscp) {
            count(counters, slot, |outcomes| &mut outcomes.marked);
        }
    } else if dry_list != 0 {
        count(counters, slot, |outcomes| &mut outcomes.would_mark);
    }
}

/// Pays and counts all that follows a verdict, for a frame that goes nowhere.
#[inline]
pub fn rehearse(host: &impl Host, cpu: &mut Cpu, frame: &(impl Frame + ?Sized), verdict: Verdict) {
    let frame = &mut Unsent(frame);
    match verdict.sequel(host, cpu, |draft, packet| draft.may_reject(frame, packet)) {
        Sequel::Reject(slot) => _ = reject(cpu, frame, slot),
        Sequel::Redirect(slot) => _ = redirect(host, cpu, frame, slot),
        Sequel::Mark(list) => mark(host, cpu, frame, list),
        Sequel::Pass | Sequel::Drop | Sequel::Challenge => {}
    }
}

#[inline(always)]
fn treatment(host: &impl Host, slot: u32) -> &Treatment {
    at(&host.tables().treatments, slot as usize)
}

#[inline(always)]
fn count(counters: &mut Counters, slot: u32, counter: impl Fn(&mut Outcomes) -> &mut u64) {
    let rule = at_mut(&mut counters.rules, slot as usize);
    for packets in [counter(&mut counters.totals.outcomes), counter(&mut rule.outcomes)] {
        *packets = packets.wrapping_add(1);
    }
}
