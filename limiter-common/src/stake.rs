//! Works out the claims on limits that are more than a plain token bucket.

use crate::{
    algorithm::Stake,
    bucket::{Charge, Meter},
    host::Host,
    layout::{Desk, Limits, MAX_LIMITS, Rule, UNSET},
    opaque::{at, at_mut},
};

/// Fills in the claims on all the limits that are [`Rule::STAKED`].
#[inline(always)]
pub fn stake_all(host: &impl Host, desk: &mut Desk, limits: &Limits) {
    // From wide to narrow, so that a parent's claim is there for its children.
    for step in 0..MAX_LIMITS {
        if !limits.has(step) {
            break;
        }
        let position = (limits.count as usize).wrapping_sub(step + 1);
        if limits.rule(host, position).is(Rule::STAKED) {
            host.stake(desk, limits, position);
        }
        if limits.rule(host, position).is(Rule::CHILD) {
            host.borrow(desk, limits, position);
        }
    }
}

#[inline(always)]
pub fn stake(host: &impl Host, desk: &mut Desk, limits: &Limits, position: usize) {
    let (seat, rule) = (limits.seat(position), limits.rule(host, position));
    let now = desk.open_claim(host, rule, position);
    let meter = meter(host, seat, now);
    let tokens = rule.tokens(&desk.packet).wrapping_mul(meter.cost.into());
    at_mut(&mut desk.claims, position).doubt = 0;

    let horizon = if meter.lanes() > 1 { meter.horizon(now) } else { 0 };
    let Stake { lane, charge, sure_until } =
        meter.stake(now, tokens, |lane| host.held(desk, Lane::new(seat, position, lane), horizon));
    let claim = at_mut(&mut desk.claims, position);
    claim.sure_until = sure_until;
    claim.key = Rule::lane_key(claim.key, lane);
    claim.cell = rule.lane_cell(meter, claim.cell as u32, lane).into();
    claim.charge = Charge { ceiling: charge.ceiling.wrapping_sub(meter.headroom), ..charge };
}

/// The meter that is in force.
#[inline(always)]
pub(crate) fn meter(host: &impl Host, seat: usize, now: u64) -> &Meter {
    if at(&host.tables().rules, seat).is(Rule::SCHEDULED)
        && let Some(term) = host.term(seat)
    {
        return term.at(now);
    }
    at(host.meters(), seat)
}

/// Settles what a child and its parent pay.
///
/// A child's bucket is its guarantee. A packet that finds room there pays both, and may use the
/// parent's headroom. Any other borrows: it pays the parent alone.
#[inline(always)]
pub fn borrow(host: &impl Host, desk: &mut Desk, limits: &Limits, child: usize) {
    let meter = at(host.meters(), limits.seat(child));
    let Some(parent) = limits.position_of(meter.parent as usize) else {
        // A parent that is disabled holds nobody back.
        at_mut(&mut desk.claims, child).charge = Charge::FREE;
        return;
    };
    let has_room = |desk: &mut Desk, position: usize| {
        let level = at(&desk.claims, position).charge.level;
        let word = host.held(desk, Lane::new(limits.seat(position), position, 0), level);
        at(&desk.claims, position).charge.on(word).is_ok()
    };
    let shared = at(host.meters(), meter.parent as usize);
    let tokens = limits.rule(host, child).tokens(&desk.packet).wrapping_mul(meter.cost.into());
    let charge = &mut at_mut(&mut desk.claims, parent).charge;
    charge.cost = charge.cost.max(tokens.wrapping_mul(shared.token));

    if has_room(desk, child) {
        let charge = &mut at_mut(&mut desk.claims, parent).charge;
        charge.ceiling = charge.ceiling.max(charge.level.wrapping_add(shared.burst));
    } else {
        // Where there is nothing to borrow it is the child that refuses, and counts the drop.
        let spared = if has_room(desk, parent) { child } else { parent };
        at_mut(&mut desk.claims, spared).charge = Charge::FREE;
    }
}

/// One lane of one claim, packed because a BPF function has few arguments.
#[derive(Clone, Copy)]
pub struct Lane(pub u64);

impl Lane {
    #[inline(always)]
    fn new(seat: usize, position: usize, lane: u32) -> Self {
        Self(u64::from(lane) << 32 | (position as u64) << 16 | seat as u64)
    }
}

/// The word that a lane holds, or any at or under `horizon` if it is that low.
#[inline(always)]
pub fn held(host: &impl Host, desk: &mut Desk, Lane(packed): Lane, horizon: u64) -> u64 {
    let (seat, lane) = (packed as usize, (packed >> 32) as u32);
    let (rule, meter) = (at(&host.tables().rules, seat), at(host.meters(), seat));
    let claim = at_mut(&mut desk.claims, (packed >> 16) as usize);
    let index = rule.lane_cell(meter, claim.cell as u32, lane);
    let mut word = host.cell(rule.shelf, index).map_or(UNSET, |cell| cell.load());
    if word <= horizon {
        return word;
    }
    let mut own = UNSET;
    if let Some(bucket) = host.bucket(rule.table(), Rule::lane_key(claim.key, lane))
        && bucket.word.load() != UNSET
    {
        (word, own) = (bucket.word.load(), bucket.own.load());
    }
    claim.doubt |= word.saturating_sub(own.max(horizon));
    word
}
