//! Finds the rules that a packet matches: one row of rule bits per field, and their AND.

use crate::{
    host::Rules,
    layout::{
        Class, FROM_ROOT, Field, MAX_LIMITS, MAX_WORDS, Plan, ROW_WORDS, RuleSet, TO_ROOT, Tables,
        seat,
    },
    opaque::{afresh, at, at_mut, opaque},
    packet::{Address, Packet},
    trie,
};

/// Each row in a [`Class`] takes this many bits.
const ROW_BITS: u32 = 20;

/// The packet's row in each field. `None` where the cheapest fields already rule out everything.
#[inline(always)]
pub fn classify(rules: &impl Rules, packet: &Packet) -> Option<Class> {
    let tables = rules.tables();
    let kind = *at(&tables.kinds, packet.kind.0 as usize);
    let port = tables.ports[usize::from(packet.port())];
    if kind == 0 || port == 0 {
        return None;
    }
    let mut class = [u64::from(kind) | u64::from(port) << ROW_BITS, 0];
    if rules.uses(Field::From) {
        class[0] |= address_row(rules, FROM_ROOT, packet, &packet.source) << (2 * ROW_BITS);
    }
    if rules.uses(Field::SourcePort) {
        class[1] |= u64::from(tables.source_ports[usize::from(packet.source_port())]);
    }
    if rules.uses(Field::Length) {
        class[1] |= u64::from(*at(&tables.lengths, packet.length.min(0xffff) as usize)) << ROW_BITS;
    }
    if rules.uses(Field::To) {
        class[1] |= address_row(rules, TO_ROOT, packet, &packet.destination) << (2 * ROW_BITS);
    }
    Some(class)
}

#[inline(always)]
fn address_row(rules: &impl Rules, root: u32, packet: &Packet, address: &Address) -> u64 {
    trie::find(root + packet.family() as u32, address, |index| rules.node(index)).into()
}

/// One word of the set of rules that a class matches.
#[inline(always)]
pub fn matched(rules: &impl Rules, class: &Class, word: usize) -> u64 {
    let row =
        |half: usize, place: u32| row_word(rules.tables(), class[half] >> (place * ROW_BITS), word);
    let mut bits = row(0, 0) & row(0, 1);
    for (field, half, place) in
        [(Field::From, 0, 2), (Field::SourcePort, 1, 0), (Field::Length, 1, 1), (Field::To, 1, 2)]
    {
        if rules.uses(field) {
            bits &= row(half, place);
        }
    }
    bits
}

#[inline(always)]
fn row_word(tables: &Tables, row: u64, word: usize) -> u64 {
    const { assert!(ROW_WORDS <= 1 << ROW_BITS) };
    *at(&tables.rows, row as usize + word)
}

/// Works out what the rules say about `plan.class`.
#[inline(always)]
pub fn draw(rules: &impl Rules, muted: &RuleSet, plan: &mut Plan) {
    let tables = rules.tables();
    let slot_at = |word, bits| at(&tables.rules, seat(word, bits)).slot;
    (plan.filter, plan.matches, plan.dry.until) = (Plan::UNFILTERED, 0, 0);
    (plan.limits[0].count, plan.limits[1].count) = (0, 0);

    for word in 0..MAX_WORDS {
        if word >= opaque(tables.words as usize) {
            return;
        }
        let plan = afresh(plan);
        let (mut bits, muted) = (matched(rules, &plan.class, word), *at(muted, word));
        let filters = bits & at(&tables.filters, word);
        if filters & !muted != 0 {
            plan.filter =
                if filters & at(&tables.allows, word) != 0 { Plan::ALLOWED } else { Plan::DENIED };
            plan.filter_slot = slot_at(word, filters & !muted);
            (plan.matches, plan.slots[0]) = (1, plan.filter_slot as u16);
            return;
        }
        if filters != 0 && plan.filter == Plan::UNFILTERED {
            (plan.filter, plan.filter_slot) = (Plan::MUTED_DENY, slot_at(word, filters));
        }
        bits &= !filters;
        for _ in 0..MAX_LIMITS {
            if bits == 0 {
                break;
            }
            let (plan, rest) = (afresh(plan), bits & (bits - 1));
            let limits = at_mut(&mut plan.limits, usize::from((bits ^ rest) & muted != 0));
            *at_mut(&mut limits.seats, limits.count as usize) = seat(word, bits) as u16;
            limits.count = limits.count.wrapping_add(1);
            *at_mut(&mut plan.slots, plan.matches as usize) = slot_at(word, bits) as u16;
            plan.matches = plan.matches.wrapping_add(1);
            bits = rest;
        }
    }
}
