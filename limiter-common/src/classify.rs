//! Finds the rules that a packet matches: one row of rule bits per field, and their AND.

use crate::{
    host::Rules,
    layout::{
        ASKS_KNOWN, ASKS_MORE, ASKS_SOCKET, Class, FROM_ROOT, Field, MAX_LIMITS, MAX_WORDS,
        PAYLOAD_ROOT, Plan, Rule, RuleSet, Standing, TO_ROOT, Tables, seat,
    },
    opaque::{afresh, at, at_mut, opaque},
    packet::{Address, Packet, halves},
    trie,
};

/// Each row in a [`Class`] takes this many bits.
const ROW_BITS: u32 = 20;

/// The packet's row in each field. `None` where the cheapest fields already rule out everything.
/// `standing` is told which of its parts matter, as [`ASKS_SOCKET`] and [`ASKS_KNOWN`].
#[inline(always)]
pub fn classify(
    rules: &impl Rules,
    packet: &Packet,
    standing: impl FnOnce(u32) -> Standing,
) -> Option<Class> {
    let tables = rules.tables();
    let kind = *at(&tables.kinds, packet.kind.0 as usize);
    let port = tables.ports[usize::from(packet.port())];
    if kind == 0 || port == 0 {
        return None;
    }
    let mut class = [u64::from(kind) | u64::from(port) << ROW_BITS, 0, 0];
    let mut asks = kind & port;
    if asks & ASKS_MORE == 0 {
        return Some(class);
    }
    let mut put = |word: usize, place: u32, row: u32| {
        class[word] |= u64::from(row) << (place * ROW_BITS);
        asks &= row;
    };
    if rules.uses(Field::From) {
        put(0, 2, address_row(rules, FROM_ROOT, packet, &packet.source));
    }
    if rules.uses(Field::SourcePort) {
        put(1, 0, tables.source_ports[usize::from(packet.source_port())]);
    }
    if rules.uses(Field::Length) {
        put(1, 1, *at(&tables.lengths, packet.length.min(0xffff) as usize));
    }
    if rules.uses(Field::To) {
        put(1, 2, address_row(rules, TO_ROOT, packet, &packet.destination));
    }
    // Other packets hold stale bytes here, but their kinds already exclude the rules that ask.
    if rules.uses(Field::Payload) {
        let root = PAYLOAD_ROOT + packet.inner.payload_length;
        put(2, 0, trie::find(root, &halves(&packet.inner.payload), |index| rules.node(index)));
    }
    if rules.uses(Field::Standing) {
        let row = *at(&tables.standings, standing(asks & (ASKS_SOCKET | ASKS_KNOWN)).index());
        class[2] |= u64::from(row) << ROW_BITS;
    }
    Some(class)
}

#[inline(always)]
pub fn address_row(rules: &impl Rules, root: u32, packet: &Packet, address: &Address) -> u32 {
    trie::find(root + packet.family() as u32, address, |index| rules.node(index))
}

/// One word of the set of rules that a class matches.
#[inline(always)]
fn matched(rules: &impl Rules, class: &Class, word: usize) -> u64 {
    let row =
        |part: usize, place: u32| row_word(rules.tables(), class[part] >> (place * ROW_BITS), word);
    let optional = |field, part, place| if rules.uses(field) { row(part, place) } else { u64::MAX };
    let more = optional(Field::From, 0, 2)
        & optional(Field::SourcePort, 1, 0)
        & optional(Field::Length, 1, 1)
        & optional(Field::To, 1, 2)
        & optional(Field::Payload, 2, 0)
        & optional(Field::Standing, 2, 1);
    // All ones where those were never looked up. Reckoned, to spare the verifier a branch.
    let asked = opaque((class[0] & class[0] >> ROW_BITS) as usize / ASKS_MORE as usize % 2);
    row(0, 0) & row(0, 1) & (more | (asked as u64).wrapping_sub(1))
}

#[inline(always)]
fn row_word(tables: &Tables, row: u64, word: usize) -> u64 {
    const { assert!(ASKS_MORE < 1 << ROW_BITS) };
    *at(&tables.rows, row as usize + word)
}

/// Works out what the rules say about `plan.class`.
#[inline(always)]
pub fn draw(rules: &impl Rules, muted: &RuleSet, plan: &mut Plan) {
    let tables = rules.tables();
    let slot_at = |word, bits| at(&tables.rules, seat(word, bits)).slot;
    (plan.filter, plan.matches, plan.dry.until) = (Plan::UNFILTERED, 0, 0);
    plan.flags = 0;
    plan.limits.iter_mut().for_each(|limits| limits.count = 0);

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
            enter(plan, tables, seat(word, bits), (bits ^ rest) & muted != 0);
            bits = rest;
        }
    }
}

/// Puts a matched limit in the lists that it belongs to.
#[inline(always)]
fn enter(plan: &mut Plan, tables: &Tables, seat: usize, muted: bool) {
    let rule = at(&tables.rules, seat);
    plan.flags |= u64::from(rule.flags);
    if !rule.is(Rule::PART) {
        *at_mut(&mut plan.slots, plan.matches as usize) = rule.slot as u16;
        plan.matches = plan.matches.wrapping_add(1);
    }
    let mut push = |list: usize| {
        let limits = &mut plan.limits[list];
        *at_mut(&mut limits.seats, limits.count as usize) = seat as u16;
        limits.count = limits.count.wrapping_add(1);
    };
    if !rule.is(Rule::ANSWERS) {
        // Reckoned, since each branch here multiplies the verifier's work.
        let marks = opaque((rule.flags & Rule::MARKS) as usize) / Rule::MARKS as usize % 2;
        push(marks * Plan::MARKING + if muted { Plan::MUTED } else { Plan::ENFORCED });
    }
    // A flood that is challenged must not drain a limit that other traffic shares.
    if !muted
        && !rule.is(Rule::CHALLENGES | Rule::MARKS)
        && rule.is(Rule::ANSWERS | Rule::BY_SOURCE | Rule::SYNS)
    {
        push(Plan::CHALLENGED);
    }
}
