//! Pays every limit that a packet matches, or none.
//!
//! A bucket lives in an LRU table, which may evict it at any time and tells nobody. So every
//! payment is written through to a *cell*, picked by a keyed hash from a fixed array. A key with
//! no entry pays from its cell, and a new entry starts as a copy of it. Keys that share a cell
//! see each other's spending until they have entries, which errs towards dropping.

use crate::{
    bucket::Shortfall,
    host::{Clock, Host},
    layout::{Claim, Claims, Entry, MAX_LIMITS, MEMO_BITS, Memo, Memory, Rule, Table, UNSET, Who},
    opaque::{at, at_mut, opaque},
    packet::Packet,
};

/// An insert into a full table costs as much as fifty lookups, so each CPU gets one per interval.
pub const INSERT_INTERVAL_NS: u64 = 20_000;
pub const INSERT_BURST: u64 = 4096;

/// The limit that had no room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Refusal {
    pub slot: u32,
    /// Another CPU took the last token after a narrower limit had been paid.
    pub raced: bool,
}

impl Rule {
    #[inline(always)]
    pub fn who(&self, packet: &Packet) -> Who {
        let mask = &self.masks[packet.family()];
        Who {
            source: [packet.source[0] & mask.source[0], packet.source[1] & mask.source[1]],
            destination: [
                packet.destination[0] & mask.destination[0],
                packet.destination[1] & mask.destination[1],
            ],
            ends: packet.ends & mask.ends,
        }
    }

    /// The bucket's key. Its upper bits are the well-mixed ones.
    #[inline(always)]
    pub fn key(&self, packet: &Packet) -> u64 {
        let mix =
            |hash: u64, part: u64| (hash ^ hash >> 32).wrapping_add(part).wrapping_mul(self.salt);
        let mask = &self.masks[packet.family()];
        let mut hash = (packet.source[0] & mask.source[0] ^ self.salt).wrapping_mul(self.salt);
        if self.is(Self::WIDE) {
            let who = self.who(packet);
            hash = mix(mix(mix(hash, who.source[1]), who.destination[0]), who.destination[1]);
        }
        mix(hash, packet.ends & mask.ends)
    }

    #[inline(always)]
    pub fn cell(&self, key: u64, packet: &Packet) -> u32 {
        let index = match self.is(Self::OWN_CELLS) {
            true => {
                let ports = packet.ends & self.masks[0].ends;
                ports | ports >> 16
            }
            false => key >> 38,
        };
        index as u32 & self.cell_mask
    }

    #[inline(always)]
    pub fn table(&self) -> Table {
        if self.is(Self::BY_SOURCE) { Table::Sources } else { Table::Services }
    }

    #[inline(always)]
    pub fn clock(&self) -> Clock {
        if self.is(Self::FINE_CLOCK) { Clock::Fine } else { Clock::Coarse }
    }

    /// What a packet costs, in the rule's unit.
    #[inline(always)]
    pub fn tokens(&self, packet: &Packet) -> u64 {
        if self.is(Self::BYTES) { u64::from(packet.length) } else { 1 }
    }
}

#[inline(always)]
pub fn admit(
    host: &impl Host,
    memory: &mut Memory,
    packet: &Packet,
    claims: &mut Claims,
) -> Result<(), Refusal> {
    if claims.count == 0 {
        return Ok(());
    }

    for position in 0..MAX_LIMITS {
        let Some(claim) = claims.get(host, position) else { break };
        let rule = rule_of(host, claim);
        claim.key = rule.key(packet);
        if is_known_dry(host, memory, rule, claim.key, packet) {
            return Err(Refusal { slot: rule.slot, raced: false });
        }
    }

    // Wide limits are read first: a flood that they refuse never reaches the table of sources.
    // The narrowest needs no reading, since it is paid first and a refusal there writes nothing.
    for step in 0..MAX_LIMITS {
        let Some(position) = claims.position_from_end(host, step) else { break };
        let claim = at_mut(&mut claims.claims, position);
        let rule = rule_of(host, claim);
        claim.now = host.now(rule.clock());
        claim.charge =
            at(host.meters(), claim.seat as usize).charge(claim.now, rule.tokens(packet));
        if position > 0
            && let Err(shortfall) = claim.charge.on(read(host, rule, claim.key, packet))
        {
            return Err(refuse(host, memory, claim, packet, shortfall, false));
        }
    }

    for position in 0..MAX_LIMITS {
        let Some(claim) = claims.get(host, position) else { break };
        if let Err(shortfall) = pay(host, memory, claim, packet) {
            return Err(refuse(host, memory, claim, packet, shortfall, position > 0));
        }
    }
    Ok(())
}

// The depth is a constant to the verifier, and ends its walk through these loops early.
impl Claims {
    #[inline(always)]
    fn has(&self, host: &impl Host, position: usize) -> bool {
        position < host.depth() && position < opaque(self.count as usize)
    }

    #[inline(always)]
    fn get(&mut self, host: &impl Host, position: usize) -> Option<&mut Claim> {
        self.has(host, position).then(|| at_mut(&mut self.claims, position))
    }

    #[inline(always)]
    fn position_from_end(&self, host: &impl Host, step: usize) -> Option<usize> {
        self.has(host, step).then(|| (self.count as usize).wrapping_sub(step + 1))
    }
}

#[inline(always)]
fn rule_of<'a>(host: &'a impl Host, claim: &Claim) -> &'a Rule {
    at(&host.tables().rules, claim.seat as usize)
}

#[inline(always)]
fn memo_of(memory: &mut Memory, key: u64) -> &mut Memo {
    &mut memory.memos[(key >> (64 - MEMO_BITS)) as usize]
}

#[inline(always)]
fn is_known_dry(
    host: &impl Host,
    memory: &mut Memory,
    rule: &Rule,
    key: u64,
    packet: &Packet,
) -> bool {
    let memo = memo_of(memory, key);
    memo.key == key
        && memo.generation == host.tables().generation
        && memo.length <= packet.length
        && host.now(rule.clock()) < memo.until
}

#[inline(always)]
fn refuse(
    host: &impl Host,
    memory: &mut Memory,
    claim: &Claim,
    packet: &Packet,
    shortfall: Shortfall,
    raced: bool,
) -> Refusal {
    let rule = rule_of(host, claim);
    if shortfall.0 > 0 {
        let memo = memo_of(memory, claim.key);
        memo.key = claim.key;
        memo.until = claim.now.wrapping_add(at(host.meters(), claim.seat as usize).wait(shortfall));
        memo.generation = host.tables().generation;
        memo.length = if rule.is(Rule::BYTES) { packet.length } else { 0 };
    }
    Refusal { slot: rule.slot, raced }
}

/// The word of a key's bucket.
#[inline(always)]
fn read(host: &impl Host, rule: &Rule, key: u64, packet: &Packet) -> u64 {
    match host.bucket(rule.table(), key).map_or(UNSET, |bucket| bucket.word.load()) {
        UNSET => host.cell(rule.shelf, rule.cell(key, packet)).map_or(UNSET, |cell| cell.load()),
        word => word,
    }
}

#[inline(always)]
fn pay(
    host: &impl Host,
    memory: &mut Memory,
    claim: &Claim,
    packet: &Packet,
) -> Result<(), Shortfall> {
    let rule = rule_of(host, claim);
    // Cells go only after their rule has, while its last packets are in flight.
    let Some(cell) = host.cell(rule.shelf, rule.cell(claim.key, packet)) else { return Ok(()) };

    let bucket = match host.bucket(rule.table(), claim.key) {
        Some(bucket) if bucket.word.load() != UNSET => bucket,
        _ => {
            claim.charge.pay(cell)?;
            if may_insert(memory, claim.now) {
                let entry =
                    Entry { word: UNSET, who: rule.who(packet), rule: rule.id, _reserved: 0 };
                host.insert(rule.table(), claim.key, &entry);
            }
            // An entry is born unset and copies the cell only once all CPUs can see it. If
            // another CPU made the copy, it may predate our payment, so we pay the entry too.
            match host.bucket(rule.table(), claim.key) {
                Some(bucket) if bucket.word.swap(UNSET, cell.load()).is_err() => bucket,
                _ => return Ok(()),
            }
        }
    };
    cell.raise(claim.charge.pay(&bucket.word)?);
    Ok(())
}

#[inline(always)]
fn may_insert(memory: &mut Memory, now: u64) -> bool {
    let paid = memory.inserts.max(now).wrapping_add(INSERT_INTERVAL_NS);
    let room = paid.wrapping_sub(now) <= INSERT_BURST * INSERT_INTERVAL_NS;
    if room {
        memory.inserts = paid;
    }
    room
}
