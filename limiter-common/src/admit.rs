//! Pays every limit that a packet matches, or none.
//!
//! A bucket lives in an LRU table, which may evict it at any time and tells nobody. So every
//! payment is written through to a *cell*, picked by a keyed hash from a fixed array. A key with
//! no entry pays from its cell, and a new entry starts as a copy of it. Keys that share a cell
//! see each other's spending until they have entries, which errs towards dropping.

use crate::{
    ban,
    bucket::{LONGEST_WAIT_NS, Shortfall},
    host::Host,
    known::is_pardoned,
    layout::{Bucket, Claim, Desk, Dry, Entry, Limits, MAX_LIMITS, Rule, UNSET, Who},
    opaque::{at, at_mut, opaque},
    word::Word,
};

/// An insert into a full table costs as much as fifty lookups, so each CPU gets one per interval.
pub const INSERT_INTERVAL_NS: u64 = 20_000;
pub const INSERT_BURST: u64 = 4096;

/// The limit that had no room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Refusal {
    /// Among the [`Limits`].
    position: usize,
    shortfall: u64,
    /// Zero, unless the key is banned.
    banned_until: u64,
    /// Not zero if another CPU took the last token after a narrower limit had been paid.
    raced: u64,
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

/// The claims on limits that are [`Rule::STAKED`] are on the desk already.
#[inline(always)]
pub fn admit(host: &impl Host, desk: &mut Desk, limits: &Limits) -> Result<(), Refusal> {
    // Wide limits are read first: a flood that they refuse never reaches the table of sources.
    // The narrowest needs no reading, since it is paid first and a refusal there writes nothing.
    for step in 0..MAX_LIMITS {
        if !limits.has(step) {
            break;
        }
        let position = (limits.count as usize).wrapping_sub(step + 1);
        let rule = limits.rule(host, position);
        if !rule.is(Rule::STAKED) {
            let now = desk.open_claim(host, rule, position);
            at_mut(&mut desk.claims, position).charge =
                at(host.meters(), limits.seat(position)).charge(now, rule.tokens(&desk.packet));
        }
        let claim = at(&desk.claims, position);
        if rule.bans(host)
            && let Some(until) = ban::running(host, claim)
        {
            return Err(Refusal { position, banned_until: until, ..Refusal::default() });
        }
        if position > 0
            && let Err(shortfall) = read(host, rule, claim)
        {
            return Err(Refusal { position, shortfall: shortfall.0, ..Refusal::default() });
        }
    }
    for position in 0..MAX_LIMITS {
        if !limits.has(position) {
            break;
        }
        let rule = limits.rule(host, position);
        if let Err(shortfall) = pay(host, desk, rule, position) {
            return Err(Refusal {
                position,
                shortfall: shortfall.0,
                banned_until: 0,
                raced: (position > 0).into(),
            });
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
    cell.raise(written, at(&desk.claims, position).charge.pay(&bucket.word)?);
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

impl Refusal {
    #[inline(always)]
    pub fn rule<'a>(&self, host: &'a impl Host, limits: &Limits) -> &'a Rule {
        limits.rule(host, self.position)
    }

    #[inline(always)]
    pub fn raced(&self) -> bool {
        self.raced != 0
    }

    #[inline(always)]
    pub fn is_ban(&self) -> bool {
        self.banned_until != 0
    }

    /// Bans the key, if its rule does that and the key alone is to blame. Known clients are spared.
    #[inline(always)]
    pub fn punish(&self, host: &impl Host, desk: &Desk, limits: &Limits) {
        let (rule, claim) = (limits.rule(host, self.position), at(&desk.claims, self.position));
        if rule.bans(host)
            && !self.is_ban()
            && ban::count(host, claim)
            && !(rule.is_staked(host) && claim.doubt != 0)
            && !is_pardoned(host, &desk.packet, claim.now)
        {
            ban::start(host, rule, claim, &desk.packet);
        }
    }

    /// Notes how long the bucket will surely stay dry.
    #[inline(always)]
    pub fn remember(&self, host: &impl Host, desk: &Desk, limits: &Limits, dry: &mut Dry) {
        let (rule, packet) = (limits.rule(host, self.position), &desk.packet);
        let Claim { now, sure_until, .. } = *at(&desk.claims, self.position);
        (dry.until, dry.flags) = if self.is_ban() {
            (self.banned_until.min(now.wrapping_add(LONGEST_WAIT_NS)), rule.flags | Dry::BANNED)
        } else if rule.bans(host) {
            // Each of its refusals counts towards a ban.
            return;
        } else if rule.is_staked(host) && sure_until != 0 {
            (sure_until.min(now.wrapping_add(LONGEST_WAIT_NS)), rule.flags)
        } else {
            let meter = at(host.meters(), limits.seat(self.position));
            (now.wrapping_add(meter.wait(Shortfall(self.shortfall))), rule.flags)
        };
        dry.slot = rule.slot;
        dry.length = if rule.is(Rule::BYTES) { packet.length.into() } else { 0 };
        dry.mask = rule.masks[packet.family()];
        dry.who = Who::of(packet, &dry.mask);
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
