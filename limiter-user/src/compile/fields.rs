//! For each field of a packet, the rules that accept each of its values.

use std::collections::BTreeSet;

use limiter_common::{
    kind::{self, Kind, Transport},
    layout::{FROM_ROOT, Field, TO_ROOT, Tables},
    trie::Node,
};

use super::{
    rows::{Full, Rows, Set},
    space::Space,
    trie::{self, Family, Step},
};
use crate::policy::{Addresses, Effect, Match, Only, Ranges, Rule, Unit};

const SYN: u8 = 0x02;
const ACK: u8 = 0x10;

pub struct Fields {
    /// [`Field`]s, as bits.
    pub used: u32,
    pub nodes: Vec<Node>,
    pub space: Space,
}

/// What one rule asks of one field: the values that it names, and those that it excepts.
type Asks<'a, T> = [Option<&'a T>; 2];

/// `rules` are in the order of their bits.
pub fn fill(rules: &[&Rule], tables: &mut Tables, mut rows: Rows) -> Result<Fields, Full> {
    let mut fields = Fields { used: 0, nodes: vec![Node::default(); 4], space: Space::default() };

    for (index, row) in tables.kinds.iter_mut().enumerate() {
        let kind = Kind(index as u32);
        if let Some(transport) = kind.transport() {
            let set = Set::of(rules, |rule| accepts(rule, kind, transport));
            *row = rows.offset(set)?;
            fields.space.kinds.push((kind, set));
        }
    }

    type Numbers = fn(&Match) -> Asks<Ranges<u16>>;
    let numbers: [(Option<Field>, &mut [u32], Numbers); 3] = [
        (None, &mut tables.ports, |m| [m.port.as_ref(), m.except_port.as_ref()]),
        (Some(Field::SourcePort), &mut tables.source_ports, |m| [m.source_port.as_ref(), None]),
        (Some(Field::Length), &mut tables.lengths, |m| [m.length.as_ref(), None]),
    ];
    for (field, table, asks) in numbers {
        let (asks, any) = asked(rules, asks);
        fields.used |= field.filter(|_| any).map_or(0, |field| field as u32);
        let steps = sweep(&asks, &mut rows, |ranges| {
            Box::new(ranges.spans().iter().map(|&(low, high)| (low.into(), high.into())))
        })?;
        let mut end = table.len();
        for step in steps.iter().rev() {
            table[step.start as usize..end].fill(step.value);
            end = step.start as usize;
        }
        let met = distinct(steps.iter().filter(|step| step.start <= u16::MAX.into()), &rows);
        fields.space.fields.iter_mut().for_each(|family| family.push(met.clone()));
    }

    type Lists = fn(&Match) -> Asks<Addresses>;
    let lists: [(Field, u32, Lists); 2] = [
        (Field::From, FROM_ROOT, |m| [m.from.as_ref(), m.except_from.as_ref()]),
        (Field::To, TO_ROOT, |m| [m.to.as_ref(), None]),
    ];
    for (field, root, asks) in lists {
        let (asks, true) = asked(rules, asks) else { continue };
        for family in Family::BOTH {
            let steps = sweep(&asks, &mut rows, |addresses| family.spans(addresses))?;
            trie::build(&mut fields.nodes, root as usize + family as usize, &steps)
                .ok_or(Full::Nodes)?;
            fields.space.fields[family as usize].push(distinct(steps.iter(), &rows));
        }
        fields.used |= field as u32;
    }

    for rule in rules {
        let limit = if let Effect::Limit(limit) = &rule.effect { Some(limit) } else { None };
        let needs = [
            (Field::Payload, rule.matches.only == Some(Only::QuicInitial)),
            (Field::Size, limit.is_some_and(|limit| limit.rate.unit == Unit::Bytes)),
            (Field::Ban, limit.is_some_and(|limit| limit.ban.is_some())),
        ];
        fields.used |= needs
            .into_iter()
            .filter(|&(_, needed)| needed)
            .map(|(field, _)| field as u32)
            .sum::<u32>();
    }
    rows.write(&mut tables.rows);
    Ok(fields)
}

/// What each rule asks, and whether any asks anything.
fn asked<'a, T>(rules: &[&'a Rule], asks: fn(&Match) -> Asks<T>) -> (Vec<Asks<'a, T>>, bool) {
    let asks: Vec<_> = rules.iter().map(|rule| asks(&rule.matches)).collect();
    let any = asks.iter().flatten().any(Option::is_some);
    (asks, any)
}

/// Walks a field from its lowest value to its highest, noting where the accepting rules change.
fn sweep<'a, T>(
    asks: &[Asks<'a, T>],
    rows: &mut Rows,
    spans: impl Fn(&'a T) -> Box<dyn Iterator<Item = (u128, u128)> + 'a>,
) -> Result<Vec<Step>, Full> {
    let mut edges = Vec::new();
    for (bit, lists) in asks.iter().enumerate() {
        for (side, list) in lists.iter().enumerate() {
            for (low, high) in list.map(&spans).into_iter().flatten() {
                edges.push((low, side as u8, bit as u16));
                edges.extend(high.checked_add(1).map(|after| (after, side as u8, bit as u16)));
            }
        }
    }
    // Each list is sorted already, and the stable sort merges such runs.
    edges.sort_by_key(|edge| edge.0);

    let mut sides =
        [(0..asks.len()).filter(|&bit| asks[bit][0].is_none()).collect(), Set::default()];
    let mut steps = Vec::new();
    if edges.first().is_none_or(|edge| edge.0 > 0) {
        steps.push(Step { start: 0, value: rows.offset(sides[0])? });
    }
    for together in edges.chunk_by(|a, b| a.0 == b.0) {
        for &(_, side, bit) in together {
            sides[usize::from(side)].flip(bit.into());
        }
        let value = rows.offset(sides[0] & !sides[1])?;
        if steps.last().is_none_or(|last| last.value != value) {
            steps.push(Step { start: together[0].0, value });
        }
    }
    Ok(steps)
}

fn distinct<'a>(steps: impl Iterator<Item = &'a Step>, rows: &Rows) -> Vec<Set> {
    let mut offsets = BTreeSet::new();
    offsets.extend(steps.map(|step| step.value));
    offsets.into_iter().map(|offset| *rows.at(offset)).collect()
}

pub fn needs_ports(rule: &Rule) -> bool {
    let asks = &rule.matches;
    asks.port.is_some()
        || asks.except_port.is_some()
        || asks.source_port.is_some()
        || matches!(&rule.effect, Effect::Limit(limit) if limit.per.port || limit.per.source_port)
}

fn accepts(rule: &Rule, kind: Kind, transport: Transport) -> bool {
    let asks = &rule.matches;
    let has_flags =
        |set, clear| matches!(transport, Transport::Tcp { flags } if flags & (set | clear) == set);
    (transport.has_ports() || !needs_ports(rule))
        && asks.protocols.as_ref().is_none_or(|protocols| {
            protocols.contains(&transport.protocol())
                || kind.has(Kind::AUTHENTICATED) && protocols.contains(&kind::AH)
        })
        && asks.tcp_flags.is_none_or(|flags| has_flags(flags.set, flags.clear))
        && asks.icmp_types.as_ref().is_none_or(|types| match transport {
            Transport::Icmp { message } => types.v4.contains(&message),
            Transport::Icmpv6 { message } => types.v6.contains(&message),
            _ => false,
        })
        && asks.only.is_none_or(|only| match only {
            Only::NewConnections => has_flags(SYN, ACK),
            Only::QuicInitial => transport == Transport::QuicInitial,
            Only::Fragments => kind.has(Kind::FRAGMENT),
        })
}
