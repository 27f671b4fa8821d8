//! What follows when a limit has no room: perhaps a ban, and a note that spares the next packets
//! the lookups.

use crate::{
    admit::Lack,
    ban,
    bucket::{LONGEST_WAIT_NS, Shortfall},
    host::Host,
    known,
    layout::{Claim, Desk, Dry, Field, Plan, Refusal, Rule, Who},
    opaque::at,
};

#[inline(always)]
pub fn follow_up(host: &impl Host, desk: &mut Desk, plan: &mut Plan, list: usize, lack: Lack) {
    let seat = plan.limits[list].seat(lack.position);
    let rule = at(&host.tables().rules, seat);
    let Claim { now, sure_until, .. } = *at(&desk.claims, lack.position);
    let flags = rule.flags | if lack.banned_until != 0 { Dry::BANNED } else { 0 };
    desk.refusal = Refusal { slot: rule.slot, flags, raced: lack.raced.into() };
    if host.uses(Field::Learning) && rule.is(Rule::RESERVES) {
        known::note_overload(host, desk.time);
    }

    let until = if lack.banned_until != 0 {
        lack.banned_until
    } else if rule.bans(host) {
        // Each of its refusals counts towards a ban, so none may be skipped.
        return punish(host, desk, rule, lack.position);
    } else if rule.is_staked(host) && sure_until != 0 {
        sure_until
    } else {
        now.wrapping_add(at(host.meters(), seat).wait(Shortfall(lack.shortfall)))
    };
    if list == Plan::ENFORCED {
        let (dry, packet) = (&mut plan.dry, &desk.packet);
        (dry.slot, dry.flags) = (rule.slot, flags);
        dry.until = until.min(now.wrapping_add(LONGEST_WAIT_NS));
        dry.length = if rule.is(Rule::BYTES) { packet.length.into() } else { 0 };
        dry.mask = rule.masks[packet.family()];
        dry.who = Who::of(packet, &dry.mask);
    }
}

/// Bans the key if it alone is to blame. Known clients are spared.
#[inline(always)]
fn punish(host: &impl Host, desk: &mut Desk, rule: &Rule, position: usize) {
    let claim = at(&desk.claims, position);
    if ban::count(host, claim)
        && !(rule.is_staked(host) && claim.doubt != 0)
        && !known::is_pardoned(host, &desk.packet, claim.now)
    {
        ban::start(host, desk, rule, position);
    }
}

impl Dry {
    #[inline(always)]
    pub fn refuses(&self, host: &impl Host, desk: &mut Desk) -> bool {
        let (Self { mask, who, .. }, packet) = (self, &desk.packet);
        if packet.source[0] & mask.source[0] != who.source[0] || packet.ends & mask.ends != who.ends
        {
            return false;
        }
        if self.flags & (Rule::WIDE | Rule::BYTES | Rule::FINE_CLOCK) == 0 {
            return desk.now(host, 0) < self.until;
        }
        packet.source[1] & mask.source[1] == who.source[1]
            && packet.destination[0] & mask.destination[0] == who.destination[0]
            && packet.destination[1] & mask.destination[1] == who.destination[1]
            && self.length <= packet.length.into()
            && self.until > desk.time
            && self.until > desk.now(host, self.flags)
    }
}
