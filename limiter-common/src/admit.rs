//! Pays every limit that a packet matches, or none.
//!
//! A bucket lives in an LRU table, which may evict it at any time and tells nobody. So every
//! payment is written through to a *cell*, picked by a keyed hash from a fixed array. A key with
//! no entry pays from its cell, and a new entry starts as a copy of it. Keys that share a cell
//! see each other's spending until they have entries, which errs towards dropping.

use crate::{
    ban,
    bucket::Shortfall,
    host::Host,
    layout::{Bucket, Claim, Desk, Entry, Field, Limits, MAX_LIMITS, Plan, Rule, UNSET},
    opaque::{afresh, at, at_mut, opaque},
    refusal, stake,
    word::Word,
};

/// An insert into a full table costs as much as fifty lookups, so each CPU gets one per interval.
pub const INSERT_INTERVAL_NS: u64 = 20_000;
pub const INSERT_BURST: u64 = 4096;

/// Why one of a packet's limits has no room.
#[derive(Clone, Copy)]
pub(crate) struct Lack {
    /// Among the [`Limits`].
    pub position: usize,
    pub shortfall: u64,
    /// Zero, unless the key is banned.
    pub banned_until: u64,
    pub raced: bool,
}

impl Desk {
    #[inline(always)]
    pub fn may_insert(&mut self, now: u64) -> bool {
        let paid = self.inserts.max(now).wrapping_add(INSERT_INTERVAL_NS);
        let room = paid.wrapping_sub(now) <= INSERT_BURST * INSERT_INTERVAL_NS;
        if room {
            self.inserts = paid;
        }
        room
    }

    /// The time by a rule's clock. The coarse one is the fine one, read once a tick.
    #[inline(always)]
    pub fn now(&mut self, host: &impl Host, flags: u32) -> u64 {
        let tick = host.tick();
        if tick != self.tick || flags & Rule::FINE_CLOCK != 0 {
            (self.tick, self.time) = (tick, host.now());
        }
        self.time
    }

    /// Finds the packet's bucket under a limit, and returns the time.
    #[inline(always)]
    pub(crate) fn open_claim(&mut self, host: &impl Host, rule: &Rule, position: usize) -> u64 {
        let now = self.now(host, rule.flags);
        let claim = at_mut(&mut self.claims, position);
        claim.key = rule.key(&self.packet);
        claim.cell = rule.cell(claim.key, &self.packet).into();
        claim.now = now;
        now
    }
}

impl Limits {
    #[inline(always)]
    pub(crate) fn has(&self, position: usize) -> bool {
        position < opaque(self.count as usize)
    }

    #[inline(always)]
    pub(crate) fn seat(&self, position: usize) -> usize {
        usize::from(*at(&self.seats, position))
    }

    #[inline(always)]
    pub(crate) fn position_of(&self, seat: usize) -> Option<usize> {
        (0..MAX_LIMITS).find(|&position| self.has(position) && self.seat(position) == seat)
    }

    #[inline(always)]
    pub fn rule<'a>(&self, host: &'a impl Host, position: usize) -> &'a Rule {
        at(&host.tables().rules, self.seat(position))
    }
}

/// Pays one of a plan's lists, or returns false and leaves the reason in `desk.refusal`. The claims
/// on limits that are [`Rule::STAKED`] are on the desk already.
#[inline(always)]
pub fn admit(host: &impl Host, desk: &mut Desk, plan: &mut Plan, list: usize) -> bool {
    let list = opaque(list).min(plan.limits.len() - 1);
    let Err(lack) = pay_all(host, desk, &plan.limits[list]) else { return true };
    refusal::follow_up(host, afresh(desk), afresh(plan), list, lack);
    false
}

#[inline(always)]
fn pay_all(host: &impl Host, desk: &mut Desk, limits: &Limits) -> Result<(), Lack> {
    let lack = |position, Shortfall(shortfall)| Lack {
        position,
        shortfall,
        banned_until: 0,
        raced: false,
    };
    // Wide limits are read first: a flood that they refuse never reaches the table of sources.
    // The narrowest needs no reading, since it is paid first and a refusal there writes nothing.
    for step in 0..MAX_LIMITS {
        if !limits.has(step) {
            break;
        }
        let desk = afresh(desk);
        let position = opaque(limits.count as usize).wrapping_sub(opaque(step) + 1);
        let rule = limits.rule(host, position);
        if !rule.is(Rule::STAKED) {
            let now = desk.open_claim(host, rule, position);
            // A lease is charged here too, since staking it would cost two calls.
            let (seat, tokens) = (limits.seat(position), rule.tokens(&desk.packet));
            at_mut(&mut desk.claims, position).charge = match host.uses(Field::Lease) {
                true => stake::meter(host, seat, now).charge_share(now, tokens),
                false => at(host.meters(), seat).charge(now, tokens),
            };
        }
        let claim = at(&desk.claims, position);
        if rule.bans(host)
            && let Some(until) = ban::running(host, claim)
        {
            return Err(Lack { banned_until: until, ..lack(position, Shortfall(0)) });
        }
        if position > 0
            && let Err(shortfall) = read(host, rule, claim)
        {
            return Err(lack(position, shortfall));
        }
    }
    for position in 0..MAX_LIMITS {
        if !limits.has(position) {
            break;
        }
        let (desk, rule) = (afresh(desk), limits.rule(host, position));
        if let Err(shortfall) = pay(host, desk, rule, position) {
            return Err(Lack { raced: position > 0, ..lack(position, shortfall) });
        }
        if rule.bans(host) {
            ban::count(host, at(&desk.claims, position));
        }
    }
    Ok(())
}

/// Whether a key's bucket has room. Its cell is cheaper to find and never owes less, so the
/// entry matters only when the cell has none.
#[inline(always)]
fn read(host: &impl Host, rule: &Rule, claim: &Claim) -> Result<(), Shortfall> {
    let cell = host.cell(rule.shelf, claim.cell as u32).map_or(UNSET, |cell| cell.load());
    let Err(shortfall) = claim.charge.on(cell) else { return Ok(()) };
    match host.bucket(rule.table(), claim.key).map_or(UNSET, |bucket| bucket.word.load()) {
        UNSET => Err(shortfall),
        word => claim.charge.on(word).map(drop),
    }
}

#[inline(always)]
fn pay(host: &impl Host, desk: &mut Desk, rule: &Rule, position: usize) -> Result<(), Shortfall> {
    let claim = at(&desk.claims, position);
    // Cells go only after their rule has, while its last packets are in flight.
    let Some(cell) = host.cell(rule.shelf, claim.cell as u32) else { return Ok(()) };
    // Loaded now, its cache miss overlaps those of the lookup.
    let written = cell.load();

    let bucket = match host.bucket(rule.table(), claim.key) {
        Some(bucket) if bucket.word.load() != UNSET => bucket,
        _ => {
            let paid = claim.charge.pay(cell)?;
            let (key, now) = (claim.key, claim.now);
            if desk.may_insert(now) {
                desk.entry =
                    Entry { who: rule.who(&desk.packet), rule: rule.id, ..Entry::default() };
                host.insert(rule.table(), key, &desk.entry);
            }
            // If another CPU copied the cell before our payment, we pay the entry too.
            match host.bucket(rule.table(), key) {
                Some(bucket) if inherit(bucket, cell) < paid => bucket,
                _ => return Ok(()),
            }
        }
    };
    let charge = &at(&desk.claims, position).charge;
    if host.is_alone() {
        bucket.word.store(charge.on(bucket.word.load())?);
        cell.store(cell.load().max(bucket.word.load()));
    } else {
        cell.raise(written, charge.pay(&bucket.word)?);
    }
    Ok(())
}

/// Starts an entry from its cell, unless another CPU has, and returns what it started from. This
/// waits until all CPUs can see the entry, so that no payment falls between the two.
#[inline(always)]
fn inherit(bucket: &Bucket, cell: &Word) -> u64 {
    let ours = cell.load();
    let inherited = bucket.inherited.swap(UNSET, ours).err().unwrap_or(ours);
    let _ = bucket.word.swap(UNSET, inherited);
    inherited
}
