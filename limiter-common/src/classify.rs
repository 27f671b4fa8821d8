//! Finds the rules that a packet matches: one row of rule bits per field, and their AND.

use crate::{
    host::Rules,
    layout::{FROM_ROOT, Field, MAX_WORDS, ROW_WORDS, RuleSet, TO_ROOT, Tables},
    opaque::{at, opaque},
    packet::{Address, Packet},
    trie,
};

/// The rules that accept each of a packet's fields.
pub struct Rows<'a> {
    kind: &'a RuleSet,
    port: &'a RuleSet,
    source_port: &'a RuleSet,
    length: &'a RuleSet,
    from: &'a RuleSet,
    to: &'a RuleSet,
}

impl<'a> Rows<'a> {
    /// `None` where the cheapest fields already rule out everything.
    #[inline(always)]
    pub fn of(rules: &'a impl Rules, packet: &Packet) -> Option<Self> {
        let tables = rules.tables();
        let kind = *at(&tables.kinds, packet.kind.0 as usize);
        let port =
            if rules.uses(Field::Port) { tables.ports[usize::from(packet.port())] } else { kind };
        if kind == 0 || port == 0 {
            return None;
        }
        let kind = row(tables, kind)?;
        let mut rows = Self {
            kind,
            port: row(tables, port)?,
            source_port: kind,
            length: kind,
            from: kind,
            to: kind,
        };
        if rules.uses(Field::SourcePort) {
            rows.source_port = row(tables, tables.source_ports[usize::from(packet.source_port())])?;
        }
        if rules.uses(Field::Length) {
            rows.length = row(tables, *at(&tables.lengths, packet.length.min(0xffff) as usize))?;
        }
        if rules.uses(Field::From) {
            rows.from = address_row(rules, FROM_ROOT, packet, &packet.source)?;
        }
        if rules.uses(Field::To) {
            rows.to = address_row(rules, TO_ROOT, packet, &packet.destination)?;
        }
        Some(rows)
    }

    /// One word of the set of rules that match.
    #[inline(always)]
    pub fn matched(&self, rules: &impl Rules, word: usize) -> u64 {
        let word = word % MAX_WORDS;
        let mut bits = self.kind[word] & self.port[word];
        if bits == 0 {
            return 0;
        }
        if rules.uses(Field::SourcePort) {
            bits &= self.source_port[word];
        }
        if rules.uses(Field::Length) {
            bits &= self.length[word];
        }
        if rules.uses(Field::From) {
            bits &= self.from[word];
        }
        if rules.uses(Field::To) {
            bits &= self.to[word];
        }
        bits
    }
}

#[inline(always)]
fn row(tables: &Tables, offset: u32) -> Option<&RuleSet> {
    tables.rows[opaque(offset as usize) % ROW_WORDS..].first_chunk()
}

#[inline(always)]
fn address_row<'a>(
    rules: &'a impl Rules,
    root: u32,
    packet: &Packet,
    address: &Address,
) -> Option<&'a RuleSet> {
    row(
        rules.tables(),
        trie::find(root + packet.family() as u32, address, |index| rules.node(index)),
    )
}
