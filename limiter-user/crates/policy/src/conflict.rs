//! Refuses a rule whose keys contradict each other, since it would protect nothing.

use std::collections::BTreeSet;

use limiter_common::abi::kind::has_ports;

use super::table::Table;
use super::vocabulary::{ACK, AH, ICMP_V4, ICMP_V6, SYN, TCP, UDP};
use super::{Effect, Error, Match, Mistake, Nat64, Only, Prefix, Rule};

/// Two keys that no packet meets together, and the remedy. The error points at the second key.
struct Conflict(&'static str, &'static str, &'static str);

pub(crate) fn check(rule: &Rule, table: &Table<'_>, nat64: &Nat64) -> Result<(), Error> {
    let matches = &rule.matches;
    if rule.action.challenges() && matches.only != Some(Only::NewConnections) {
        let mistake =
            Mistake::new("only a SYN can be challenged", "write only = \"new-connections\"");
        return Err(table.require("action", "challenge")?.error(mistake));
    }
    let found =
        protocols(rule).or_else(|| families(matches)).or_else(|| exclusions(matches, nat64));
    let Some(Conflict(first, second, remedy)) = found else { return Ok(()) };
    let message = format!("no packet can match both \"{first}\" and \"{second}\"");
    let mistake = Mistake::new(message, remedy);
    Err(match table.get(second) {
        Some(field) => field.error_at_key(mistake),
        None => table.error(mistake),
    })
}

/// The values that one key leaves possible, and what to say when another key leaves none of them.
struct Constraint {
    key: &'static str,
    possible: BTreeSet<u8>,
    remedy: &'static str,
}

fn first_conflict(constraints: &[Constraint]) -> Option<Conflict> {
    constraints.iter().enumerate().find_map(|(index, later)| {
        let earlier =
            constraints[..index].iter().find(|it| it.possible.is_disjoint(&later.possible))?;
        Some(Conflict(earlier.key, later.key, later.remedy))
    })
}

fn present(candidates: [(u8, bool); 2]) -> BTreeSet<u8> {
    candidates.into_iter().filter_map(|(value, present)| present.then_some(value)).collect()
}

fn protocols(rule: &Rule) -> Option<Conflict> {
    let matches = &rule.matches;
    let mut constraints = Vec::new();
    let mut constrain =
        |key, possible, remedy| constraints.push(Constraint { key, possible, remedy });

    // Any protocol can follow an Authentication Header.
    if let Some(protocols) = matches.protocols.as_ref().filter(|it| !it.contains(&AH)) {
        constrain("protocol", protocols.clone(), "remove one of them");
    }
    if let Some(types) = &matches.icmp_types {
        let versions = present([(ICMP_V4, !types.v4.is_empty()), (ICMP_V6, !types.v6.is_empty())]);
        constrain("icmp-type", versions, "write protocol = \"icmp\", or remove one of them");
    }
    if matches.tcp_flags.is_some() {
        constrain("tcp-flags", [TCP].into(), "only TCP has these flags: remove one of them");
    }
    match matches.only {
        Some(Only::NewConnections) => {
            constrain("only", [TCP].into(), "\"new-connections\" is for TCP: remove one of them");
        }
        Some(Only::QuicInitial) => {
            constrain("only", [UDP].into(), "\"quic-initial\" is for UDP: remove one of them");
        }
        Some(Only::Unsolicited | Only::Replies) => {
            constrain(
                "only",
                [TCP, UDP].into(),
                "only TCP and UDP have sockets: remove one of them",
            );
        }
        Some(Only::Fragments) | None => {}
    }
    if matches.payloads.is_some() {
        constrain(
            "payload-prefix",
            [UDP].into(),
            "only UDP payloads are looked at: remove one of them",
        );
    }
    let port_keys = [
        ("port", matches.port.is_some()),
        ("except-port", matches.except_port.is_some()),
        ("source-port", matches.source_port.is_some()),
        ("per", matches!(&rule.effect, Effect::Limit(it) if it.per.port || it.per.source_port)),
    ];
    if let Some((key, _)) = port_keys.into_iter().find(|&(_, set)| set) {
        let remedy = "only TCP, UDP, SCTP, DCCP and UDP-Lite have ports: leave the port out";
        constrain(key, (0..=u8::MAX).filter(|&it| has_ports(it)).collect(), remedy);
    }
    first_conflict(&constraints)
}

fn families(matches: &Match) -> Option<Conflict> {
    let addresses = [("from", &matches.from), ("to", &matches.to)].map(|(key, addresses)| {
        addresses.as_ref().map(|it| (key, it.v4.is_empty(), it.v6.is_empty()))
    });
    let types =
        matches.icmp_types.as_ref().map(|it| ("icmp-type", it.v4.is_empty(), it.v6.is_empty()));
    let constraint = |(key, no_v4, no_v6): (_, bool, bool)| Constraint {
        key,
        possible: present([(4, !no_v4), (6, !no_v6)]),
        remedy: "one is IPv4 and the other IPv6: give them a version in common, or write \
                 clients behind NAT64 by their IPv6 addresses",
    };
    first_conflict(
        &addresses.into_iter().chain([types]).flatten().map(constraint).collect::<Vec<_>>(),
    )
}

fn exclusions(matches: &Match, nat64: &Nat64) -> Option<Conflict> {
    if let (Some(ports), Some(except)) = (&matches.port, &matches.except_port)
        && except.covers(ports)
    {
        return Some(Conflict("port", "except-port", "this excepts every port listed: narrow it"));
    }
    if let (Some(from), Some(except)) = (&matches.from, &matches.except_from)
        && except.covers(from)
        // IPv4 ranges that were only implied by NAT64 entries are no reason to refuse a policy.
        && !nat64.prefixes().any(|(network, length)| except.touches(Prefix::new(network.into(), length)))
    {
        let remedy = "this excepts every address listed: narrow it";
        return Some(Conflict("from", "except-from", remedy));
    }
    if let (Some(Only::NewConnections), Some(flags)) = (matches.only, matches.tcp_flags)
        && (flags.clear & SYN != 0 || flags.set & ACK != 0)
    {
        let remedy = "a new connection is \"syn,!ack\": remove one of them";
        return Some(Conflict("only", "tcp-flags", remedy));
    }
    None
}
