//! Charges a packet to every limit in a list, or to none.
//!
//! A bucket is one number, its theoretical arrival time (TAT), which [`Meter`](crate::abi::Meter)
//! explains. The TAT is kept in two places:
//!
//! - The key's *entry* in an LRU table is exact, but the table may evict it at any time without notice.
//! - The key's *cell* is an element of a fixed array, picked by a keyed hash, like a counter in a
//!   count-min sketch. It holds the highest TAT of all the keys that share it.
//!
//! Every charge to an entry is written through to the cell. A key with no entry is charged to its cell,
//! and a new entry starts as a copy of the cell. An eviction therefore forgets nothing. Keys that share
//! a cell see each other's spending until they have entries, which errs towards dropping.
//!
//! A list is sorted from the *narrowest* limit, whose buckets the fewest packets share (one for each
//! source), to the *widest* (one for all traffic). `host` supplies the maps and the clock.

mod ban;
mod drop_cache;
pub mod known;
mod refusal;

pub use ban::is_banned;

use crate::{
    abi::{
        Atomic64, BucketCharge, Entry, Host, LimitList, MAX_LIMITS, MatchedRules, Rule, RuleFlags,
        Scratch, SharedEntry, UNSET, list,
    },
    classify,
    meter::{self, Shortfall},
    verifier::{at, opaque, reload_pointer},
};

/// An insert into a full table costs as much as fifty lookups, so each CPU gets one in this interval.
pub const INSERT_INTERVAL_NS: u64 = 20_000;
/// The inserts that a CPU may make at once after a quiet time.
pub const INSERT_BURST: u64 = 4096;

/// The steps of this module that the XDP program calls as global subprograms. Each default body calls
/// the function of the same name.
pub trait Subprograms: classify::Subprograms + meter::Subprograms {
    #[inline]
    fn admit(&self, scratch: &mut Scratch, matched: &mut MatchedRules, list: usize) -> bool {
        admit(self, scratch, matched, list)
    }

    #[inline]
    fn is_banned(&self, scratch: &mut Scratch) -> bool {
        is_banned(self, scratch)
    }

    #[inline]
    fn learn_from_handshake(&self, scratch: &mut Scratch) {
        known::learn_from_handshake(self, scratch);
    }

    #[inline]
    fn learn_from_traffic(&self, scratch: &mut Scratch) {
        known::learn_from_traffic(self, scratch);
    }
}

/// Says which of a packet's limits has no room, and why.
#[derive(Clone, Copy)]
struct LimitExceeded {
    /// The limit's position in its list.
    position: usize,
    /// What the bucket lacks. It is zero if the key is banned, or if other CPUs won every attempt.
    shortfall: Shortfall,
    /// The time at which the limit's ban on the key ends, or zero if there is no ban.
    banned_until: u64,
    /// Whether a narrower limit had been charged already.
    raced: bool,
}

impl LimitExceeded {
    #[inline(always)]
    fn new(position: usize, shortfall: Shortfall) -> Self {
        Self { position, shortfall, banned_until: 0, raced: false }
    }
}

/// Charges `scratch.packet` to the limits in `matched.limits[list_index]`. If one has no room, this returns
/// false and names that limit in `scratch.refusal`.
///
/// The caller has run [`meter::prepare_charges`] if any limit in the list needs it.
#[inline(always)]
pub fn admit(
    host: &impl Subprograms,
    scratch: &mut Scratch,
    matched: &mut MatchedRules,
    list_index: usize,
) -> bool {
    // The verifier needs this bound, since it knows nothing of a global subprogram's arguments.
    let list_index = opaque(list_index).min(list::COUNT - 1);
    let limits = &matched.limits[list_index];
    host.on_charge(list_index, limits);
    let charged = check_all(host, scratch, limits).and_then(
        #[inline(always)]
        |()| charge_all(host, scratch, limits),
    );
    let Err(exceeded) = charged else { return true };
    refusal::record(host, reload_pointer(scratch), reload_pointer(matched), list_index, exceeded);
    false
}

/// Works out each limit's charge, and checks that its bucket has room. This writes to no bucket.
///
/// The widest limit goes first, so a flood that it refuses never reaches the table of sources.
#[inline(always)]
fn check_all(
    host: &impl Host,
    scratch: &mut Scratch,
    limits: &LimitList,
) -> Result<(), LimitExceeded> {
    for step in 0..MAX_LIMITS {
        if !limits.has(step) {
            break;
        }
        let scratch = reload_pointer(scratch);
        let position = opaque(limits.len as usize).wrapping_sub(opaque(step) + 1);
        let rule = limits.rule(host, position);
        if !rule.is(RuleFlags::COMPLEX_CHARGE) {
            meter::prepare_plain_charge(host, scratch, limits, position);
        }
        let pending = at(&scratch.charges, position);
        if ban::can_ban(host, rule)
            && let Some(banned_until) = ban::running_ban(host, pending)
        {
            return Err(LimitExceeded {
                banned_until,
                ..LimitExceeded::new(position, Shortfall(0))
            });
        }
        // The narrowest limit needs no check: it is charged first, and a refusal there writes nothing.
        if position > 0
            && let Err(shortfall) = check_bucket(host, rule, pending)
        {
            return Err(LimitExceeded::new(position, shortfall));
        }
    }
    Ok(())
}

/// Charges each limit, from the narrowest to the widest.
///
/// A limit after the first refuses only in a race, as when another CPU has taken its last token since
/// `check_all`. The limits before it then stay charged, because lowering a TAT could create credit.
#[inline(always)]
fn charge_all(
    host: &impl Host,
    scratch: &mut Scratch,
    limits: &LimitList,
) -> Result<(), LimitExceeded> {
    for position in 0..MAX_LIMITS {
        if !limits.has(position) {
            break;
        }
        let (scratch, rule) = (reload_pointer(scratch), limits.rule(host, position));
        if let Err(shortfall) = charge_bucket(host, scratch, rule, position) {
            return Err(LimitExceeded {
                raced: position > 0,
                ..LimitExceeded::new(position, shortfall)
            });
        }
        if ban::can_ban(host, rule) {
            // Only a refusal can start a ban, so the result does not matter here.
            let _ = ban::charge_own_tat(host, at(&scratch.charges, position));
        }
    }
    Ok(())
}

/// Checks that one bucket has room. The cell is cheaper to find, and holds at least all that the key
/// has spent, so the entry matters only if the cell has no room.
#[inline(always)]
fn check_bucket(host: &impl Host, rule: &Rule, pending: &BucketCharge) -> Result<(), Shortfall> {
    let cell_tat =
        host.cell(rule.cell_array, pending.cell as u32).map_or(UNSET, |cell| cell.load());
    let Err(shortfall) = pending.charge.next_tat(cell_tat) else { return Ok(()) };
    match host.entry(rule.table(), pending.hash).map_or(UNSET, |entry| entry.tat.load()) {
        UNSET => Err(shortfall),
        tat => pending.charge.next_tat(tat).map(drop),
    }
}

/// Charges one bucket: its entry and its cell, or only its cell if it has no entry.
#[inline(always)]
fn charge_bucket(
    host: &impl Host,
    scratch: &mut Scratch,
    rule: &Rule,
    position: usize,
) -> Result<(), Shortfall> {
    let pending = at(&scratch.charges, position);
    // A cell is missing only if a reload has just removed the rule, with this packet in flight.
    let Some(cell) = host.cell(rule.cell_array, pending.cell as u32) else { return Ok(()) };
    // Loading the cell now lets its cache miss overlap those of the lookup.
    let cell_tat = cell.load();

    let entry = match host.entry(rule.table(), pending.hash) {
        Some(entry) if entry.tat.load() != UNSET => entry,
        _ => {
            // The cell is charged before the insert, so a packet that is dropped creates no entry.
            let charged_tat = pending.charge.commit(cell)?;
            let (hash, now) = (pending.hash, pending.now);
            if scratch.may_insert(now) {
                let flow_key = rule.flow_key(&scratch.packet);
                scratch.new_entry = Entry { flow_key, rule: rule.id, ..Entry::default() };
                host.insert_entry(rule.table(), hash, &scratch.new_entry);
            }
            // Normally the entry now copies the cell, with this charge in it. But if another CPU made
            // the copy before this charge, the entry lacks it, and is charged below.
            match host.entry(rule.table(), hash) {
                Some(entry) if inherit_from_cell(entry, cell) < charged_tat => entry,
                _ => return Ok(()),
            }
        }
    };
    let charge = &at(&scratch.charges, position).charge;
    if host.is_single_threaded() {
        entry.tat.store(charge.next_tat(entry.tat.load())?);
        cell.store(cell.load().max(entry.tat.load()));
    } else {
        let new_tat = charge.commit(&entry.tat)?;
        // This is the write-through. `cell_tat` is only the first guess for its `compare_exchange`.
        cell.raise(cell_tat, new_tat);
    }
    Ok(())
}

/// Copies the cell's TAT into a new entry, unless another CPU has, and returns the TAT that was copied.
///
/// The copy comes after the insert, when all CPUs can see the entry. A copy before the insert would
/// miss the charges that other CPUs made to the cell in between.
#[inline(always)]
fn inherit_from_cell(entry: &SharedEntry, cell: &Atomic64) -> u64 {
    let ours = cell.load();
    let inherited = entry.inherited_tat.compare_exchange(UNSET, ours).err().unwrap_or(ours);
    let _ = entry.tat.compare_exchange(UNSET, inherited);
    inherited
}

/// Returns whether the limit at `position` has room for `scratch.packet`, and charges nothing. This is
/// for `explain`, which has run [`meter::prepare_charges`].
pub fn has_room(
    host: &impl Host,
    scratch: &mut Scratch,
    limits: &LimitList,
    position: usize,
) -> bool {
    let rule = limits.rule(host, position);
    if !rule.is(RuleFlags::COMPLEX_CHARGE) {
        meter::prepare_plain_charge(host, scratch, limits, position);
    }
    check_bucket(host, rule, at(&scratch.charges, position)).is_ok()
}

impl Scratch {
    /// Takes one of this CPU's inserts, and returns false if there is none left.
    #[inline(always)]
    fn may_insert(&mut self, now: u64) -> bool {
        let next_tat = self.insert_tat.max(now).wrapping_add(INSERT_INTERVAL_NS);
        let has_room = next_tat.wrapping_sub(now) <= INSERT_BURST * INSERT_INTERVAL_NS;
        if has_room {
            self.insert_tat = next_tat;
        }
        has_room
    }
}
