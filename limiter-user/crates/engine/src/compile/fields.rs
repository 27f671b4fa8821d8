//! For each field of a packet, the rules that accept each of its values.

use std::collections::BTreeSet;

use limiter_common::abi::{
    FROM_ROOT, Feature, KNOWN_ROOT, Lookups, PAYLOAD_ROOT, PAYLOAD_SEEN, PeerState, ROOTS,
    RuleFlags, Socket, TO_ROOT, Tables,
    kind::{self, ACK, Kind, SYN, Transport},
    trie::Node,
};
use limiter_policy::{
    Action, Addresses, Effect, Limit, Match, Mode, Only, Payload, Ranges, Rule, Unit,
};

use super::{
    parts::Piece,
    rows::{Full, Rows, Set},
    space::Space,
    trie::{self, Family, Step},
};

pub struct Fields {
    /// [`Feature`]s, as bits.
    pub used: u32,
    pub nodes: Vec<Node>,
    pub space: Space,
}

/// What one rule asks of one field: the values that it names, and those that it excepts.
type Asks<'a, T> = [Option<&'a T>; 2];

/// `pieces` are in the order of their bits.
pub fn fill(pieces: &[&Piece], tables: &mut Tables) -> Result<Fields, Full> {
    let rules: &[&Rule] = &pieces.iter().map(|piece| &*piece.rule).collect::<Vec<_>>();
    let mut fields = Fields {
        used: needs(pieces),
        nodes: vec![Node::default(); ROOTS],
        space: Space::default(),
    };
    let only = |only| Set::of(rules, |rule| rule.matches.only == Some(only));
    let (unsolicited, replies) = (only(Only::Unsolicited), only(Only::Replies));
    let strangers: Set = (0..pieces.len()).filter(|&bit| pieces[bit].is_for_strangers()).collect();
    let sockets = unsolicited | replies;
    let more = Set::of(rules, |rule| asks_more(&rule.matches)) | sockets | strangers;
    let mut rows = Rows::new(
        tables.row_len as usize,
        [
            (sockets, Lookups::SOCKET),
            (strangers, Lookups::KNOWN_CLIENT),
            (more, Lookups::OTHER_FIELDS),
        ],
    );

    for (index, row) in tables.kinds.iter_mut().enumerate() {
        let kind = Kind(index as u32);
        if let Some(transport) = kind.transport() {
            let set = Set::of(rules, |rule| accepts(rule, kind, transport));
            *row = rows.offset(set)?;
            fields.space.kinds.push((kind, set));
        }
    }

    type Numbers = fn(&Match) -> Asks<Ranges<u16>>;
    let numbers: [(Option<Feature>, &mut [u32], Numbers); 3] = [
        (None, &mut tables.ports, |m| [m.port.as_ref(), m.except_port.as_ref()]),
        (Some(Feature::SourcePort), &mut tables.source_ports, |m| [m.source_port.as_ref(), None]),
        (Some(Feature::Length), &mut tables.lengths, |m| [m.length.as_ref(), None]),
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
    let lists: [(Feature, u32, Lists); 2] = [
        (Feature::From, FROM_ROOT, |m| [m.from.as_ref(), m.except_from.as_ref()]),
        (Feature::To, TO_ROOT, |m| [m.to.as_ref(), None]),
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

    for socket in [Socket::Open, Socket::None, Socket::Connected, Socket::Established] {
        let excluded = match socket {
            Socket::Open => sockets,
            Socket::None => replies,
            Socket::Connected | Socket::Established => unsolicited,
        };
        for (known, excluded) in [(false, excluded), (true, excluded | strangers)] {
            tables.peer_states[PeerState { socket, known }.index()] =
                rows.offset(Set::of(rules, |_| true) & !excluded)?;
        }
    }
    let mut choose = |choices: Vec<Set>| {
        fields.space.fields.iter_mut().for_each(|family| family.push(choices.clone()))
    };
    choose(tables.peer_states.iter().map(|&offset| *rows.at(offset)).collect());

    if fields.used & Feature::Payload as u32 != 0 {
        // Payloads are padded with zeros to be compared, so each length has a trie of its own,
        // of the prefixes that fit in it.
        let mut met = Vec::new();
        for length in 0..=PAYLOAD_SEEN {
            let fitting = |payloads: &Vec<Payload>| {
                payloads
                    .iter()
                    .filter(|it| usize::from(it.length) <= length)
                    .map(Payload::span)
                    .collect()
            };
            let ranges: Vec<Option<Ranges<u128>>> =
                rules.iter().map(|rule| rule.matches.payloads.as_ref().map(fitting)).collect();
            let asks: Vec<_> = ranges.iter().map(|ranges| [ranges.as_ref(), None]).collect();
            let steps = sweep(&asks, &mut rows, |ranges| Box::new(ranges.spans().iter().copied()))?;
            trie::build(&mut fields.nodes, PAYLOAD_ROOT as usize + length, &steps)
                .ok_or(Full::Nodes)?;
            met.extend(steps);
        }
        choose(distinct(met.iter(), &rows));
    }

    let known: Vec<_> = rules.iter().filter_map(|rule| rule.limit()?.known.as_ref()).collect();
    for family in Family::BOTH {
        let spans: Ranges<u128> = known.iter().flat_map(|known| family.spans(known)).collect();
        trie::build(
            &mut fields.nodes,
            KNOWN_ROOT as usize + family as usize,
            &trie::membership(&spans),
        )
        .ok_or(Full::Nodes)?;
    }

    rows.write(&mut tables.rows);
    Ok(fields)
}

/// The [`Feature`]s that turn code on, as against those that index a table.
fn needs(pieces: &[&Piece]) -> u32 {
    let of = |&Piece { rule, purpose, .. }: &&Piece| {
        let limit = |has: fn(&Limit) -> bool| rule.limit().is_some_and(has);
        let sockets = rule.matches.asks_socket();
        let (reserves, challenges) = (limit(|it| it.reserve.is_some()), rule.action.challenges());
        let (rejects, marks) = (matches!(rule.action, Action::Reject(_)), rule.action.marks());
        [
            (Feature::Quic, rule.matches.only == Some(Only::QuicInitial)),
            (Feature::Payload, rule.matches.payloads.is_some()),
            (Feature::ByteLimits, limit(|it| it.rate.unit == Unit::Bytes)),
            (Feature::Ban, limit(|it| it.ban.is_some())),
            (Feature::PreparedCharges, purpose.contains(RuleFlags::PREPARED)),
            (Feature::Lease, limit(|it| it.fleet.is_some() || it.adaptive.is_some())),
            (Feature::HeaderOffsets, sockets || reserves || challenges || rejects || marks),
            (Feature::PeerState, sockets || reserves),
            (Feature::Learning, reserves),
            (Feature::ListedClients, limit(|it| it.known.is_some())),
            (Feature::Challenge, challenges),
            (Feature::Reject, rejects),
            (Feature::Mark, marks),
            (Feature::Redirect, rule.action.exit().is_some()),
            (
                Feature::KnownClientsSkipBans,
                limit(|it| it.reserve.is_some() && it.mode == Mode::Enforce),
            ),
        ]
    };
    pieces
        .iter()
        .flat_map(of)
        .filter(|&(_, needed)| needed)
        .fold(0, |fields, (field, _)| fields | field as u32)
}

/// Whether a packet's kind and port leave it open if these keys match, sockets aside.
fn asks_more(keys: &Match) -> bool {
    [&keys.from, &keys.except_from, &keys.to].iter().any(|list| list.is_some())
        || keys.source_port.is_some()
        || keys.length.is_some()
        || keys.payloads.is_some()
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
    let is_udp = matches!(transport, Transport::Ports(kind::UDP) | Transport::QuicInitial);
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
            Only::Unsolicited | Only::Replies => is_udp || has_flags(0, 0) && !has_flags(SYN, ACK),
        })
        && (is_udp || asks.payloads.is_none())
}
