//! Warns of source lists that cover a whole NAT64 prefix. They match none of its clients, because
//! those are matched by their IPv4 addresses.

use std::{mem::discriminant, net::Ipv6Addr};

use limiter_policy::{Addresses, Policy, Prefix, RuleName};

use super::Warning;

/// The source lists of one rule.
struct Sources<'a> {
    rule: &'a RuleName,
    line: usize,
    from: Option<&'a Addresses>,
    except_from: Option<&'a Addresses>,
    /// The lists that pick out some of the clients that the rule matches, each with its key.
    subsets: Vec<(&'static str, &'a Addresses)>,
    /// Whether a rule of the same kind lists every IPv4 address in its `from`.
    has_ipv4_twin: bool,
}

pub(super) fn advise(policy: &Policy) -> Vec<Warning> {
    let packet_rules = policy.rules.iter().map(|rule| Sources {
        rule: &rule.name,
        line: rule.line,
        from: rule.matches.from.as_ref(),
        except_from: rule.matches.except_from.as_ref(),
        subsets: Vec::from_iter(rule.limit().and_then(|it| Some(("known", it.known.as_ref()?)))),
        has_ipv4_twin: policy.rules.iter().any(|other| {
            discriminant(&other.effect) == discriminant(&rule.effect)
                && other.matches.from.as_ref().is_some_and(has_all_ipv4)
        }),
    });
    let requests = &policy.requests.rules;
    let request_rules = requests.iter().map(|rule| Sources {
        rule: &rule.name,
        line: rule.line,
        from: rule.matches.from.as_ref(),
        except_from: rule.matches.except_from.as_ref(),
        subsets: rule
            .tiers
            .iter()
            .filter_map(|it| Some(("tier.from", it.from.as_ref()?)))
            .collect(),
        has_ipv4_twin: requests.iter().any(|it| it.matches.from.as_ref().is_some_and(has_all_ipv4)),
    });
    let prefixes = policy.nat64().prefixes();
    let prefixes =
        Vec::from_iter(prefixes.map(|(start, length)| Prefix::new(start.into(), length)));
    let warning = |sources: Sources| prefixes.iter().find_map(|&prefix| sources.warning(prefix));
    packet_rules.chain(request_rules).filter_map(warning).collect()
}

impl Sources<'_> {
    fn warning(&self, prefix: Prefix) -> Option<Warning> {
        let misses_clients = |list: &Addresses| {
            list.covers_prefix(prefix) && !has_all_ipv4(list) && !is_bogon_list(list)
        };
        let is_excepted = self.except_from.is_some_and(|list| list.covers_prefix(prefix));
        let from =
            self.from.filter(|list| !(is_excepted || self.has_ipv4_twin && has_all_ipv6(list)));
        // An exception matters only if the rule can match an IPv4 source.
        let except_from = self.except_from.filter(|_| self.from.is_none_or(|it| !it.v4.is_empty()));
        let lists = [from.map(|it| ("from", it)), except_from.map(|it| ("except-from", it))];
        let mut lists = lists.into_iter().flatten().chain(self.subsets.iter().copied());
        let (key, _) = lists.find(|(_, list)| misses_clients(list))?;
        let otherwise = match key {
            "from" => "put the prefix in `except-from` if you mean native IPv6 only",
            _ => "take the prefix out of the list",
        };
        Some(Warning {
            code: "nat64",
            rule: self.rule.clone(),
            line: self.line,
            message: format!(
                "the `{key}` of \"{}\" covers the NAT64 prefix {prefix} but none of its clients, \
                 which are matched by their IPv4 addresses",
                self.rule
            ),
            remedy: format!("list the IPv4 ranges that you mean, or {otherwise}"),
        })
    }
}

fn has_all_ipv4(list: &Addresses) -> bool {
    list.v4.spans() == [(0, u32::MAX)]
}

fn has_all_ipv6(list: &Addresses) -> bool {
    list.v6.spans() == [(0, u128::MAX)]
}

/// Bogon lists cover the well-known prefix as part of the reserved space, which starts at `::`.
fn is_bogon_list(list: &Addresses) -> bool {
    list.contains(Ipv6Addr::UNSPECIFIED.into()) && !has_all_ipv6(list)
}
