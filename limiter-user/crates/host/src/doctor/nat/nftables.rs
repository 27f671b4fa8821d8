//! Reads the nftables tables that have NAT chains, including those that `iptables-nft` writes.

use std::{collections::BTreeMap, ffi::CStr, io};

use limiter_policy::Prefix;
use netlink_bindings::{
    nftables::{ExprOps, IterableDataAttrs, IterableRuleAttrs, Nfgenmsg, Request},
    utils::{find_attr, parse_ip},
};

use super::{ANY_IPV4, ANY_IPV6, Kind, Selector, Table, Target, iptables};
use crate::kernel::netlink;

/// The packet field that a rule loaded last, which its next comparison tests.
#[derive(Clone, Copy, PartialEq)]
enum Field {
    Family,
    Protocol,
    Port,
    /// The start of a destination address that has this many bytes in all.
    Destination(usize),
    Other,
}

pub(super) fn tables() -> io::Result<Vec<Table>> {
    let mut tables = BTreeMap::<_, Table>::new();
    let request = Request::new().op_getchain_dump(&Nfgenmsg::new());
    let listed = netlink::for_each(&request, |(header, chain)| {
        if chain.get_type().is_ok_and(|kind| kind == c"nat")
            && let (Ok(table), Ok(name)) = (chain.get_table(), chain.get_name())
            && let Ok(hook) = chain.get_hook().and_then(|hook| hook.get_num())
        {
            let table = tables.entry((header.nfgen_family, table.to_owned())).or_default();
            table.hooks.push((hook as i32, text(name)));
        }
    });
    match listed {
        // A kernel without nftables answers with one of these.
        Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EOPNOTSUPP)) => {}
        result => result?,
    }

    for ((family, name), table) in &mut tables {
        table.description = format!("the nftables table \"{}\"", text(name));
        table.family = family_prefix(*family);
        let header = Nfgenmsg { nfgen_family: *family, ..Nfgenmsg::new() };
        let mut request = Request::new().op_getrule_dump(&header);
        request.encode().push_table(name);
        netlink::for_each(&request, |(_, rule)| {
            let (selector, targets) = parse(&rule, |set| elements(&header, name, set));
            let chain = table.chains.entry(rule.get_chain().map(text).unwrap_or_default());
            chain.or_default().extend(targets.into_iter().map(|to| (selector.clone(), to)));
        })?;
    }
    Ok(tables.into_values().collect())
}

fn parse(
    rule: &IterableRuleAttrs,
    elements_of: impl Fn(&CStr) -> Option<Vec<Element>>,
) -> (Selector, Vec<Target>) {
    let (mut selector, mut targets, mut field) = (Selector::default(), Vec::new(), Field::Other);
    for expression in rule.get_expressions().iter().flat_map(|list| list.get_elem()) {
        match expression.get_name().map(CStr::to_bytes) {
            Ok(b"masq") => targets.push(Target::Translate(Kind::Masquerade)),
            Ok(b"redir") => targets.push(Target::Translate(Kind::Destination)),
            _ => {}
        }
        let signed = |number: Result<u32, _>| number.map_or(-1, |number| number as i32);
        let mut loaded = Field::Other;
        match expression.get_data() {
            Ok(ExprOps::Meta(meta)) => match signed(meta.get_key()) {
                libc::NFT_META_NFPROTO => loaded = Field::Family,
                libc::NFT_META_L4PROTO => loaded = Field::Protocol,
                _ => {}
            },
            Ok(ExprOps::Payload(load)) => {
                loaded = match [load.get_base(), load.get_offset(), load.get_len()].map(signed) {
                    [libc::NFT_PAYLOAD_TRANSPORT_HEADER, 2, 2] => Field::Port,
                    [libc::NFT_PAYLOAD_NETWORK_HEADER, 6 | 9, 1] => Field::Protocol,
                    [libc::NFT_PAYLOAD_NETWORK_HEADER, 16, ..=4] => Field::Destination(4),
                    [libc::NFT_PAYLOAD_NETWORK_HEADER, 24, ..=16] => Field::Destination(16),
                    _ => Field::Other,
                }
            }
            Ok(ExprOps::Cmp(cmp)) => {
                compare(&mut selector, field, signed(cmp.get_op()), value(cmp.get_data().ok()));
                // A range may be two comparisons of one field.
                loaded = field;
            }
            Ok(ExprOps::Range(range)) if signed(range.get_op()) == libc::NFT_RANGE_EQ => {
                compare(&mut selector, field, libc::NFT_CMP_GTE, value(range.get_from_data().ok()));
                compare(&mut selector, field, libc::NFT_CMP_LTE, value(range.get_to_data().ok()));
            }
            Ok(ExprOps::Lookup(lookup)) => {
                // `get_dreg` reads the wrong attribute, because the bindings misnumber it.
                const NFTA_LOOKUP_DREG: u16 = 3;
                let jumps = find_attr(lookup.get_buf(), NFTA_LOOKUP_DREG)
                    == Some(&libc::NFT_REG_VERDICT.to_be_bytes());
                let by_port =
                    field == Field::Port && signed(lookup.get_flags()) != libc::NFT_LOOKUP_F_INV;
                if (jumps || by_port)
                    && let Some(elements) = lookup.get_set().ok().and_then(&elements_of)
                {
                    if by_port {
                        selector.ports = port_ranges(&elements);
                    }
                    targets.extend(elements.into_iter().filter_map(|it| it.jump).map(Target::Jump));
                }
            }
            Ok(ExprOps::Immediate(constant)) => {
                targets.extend(jump(constant.get_data().ok()).map(Target::Jump))
            }
            Ok(ExprOps::Nat(nat)) => {
                targets.push(Target::Translate(match signed(nat.get_type()) {
                    libc::NFT_NAT_DNAT => Kind::Destination,
                    _ => Kind::Source,
                }))
            }
            Ok(ExprOps::Match(extension)) => {
                if let (Ok(name), Ok(data)) = (extension.get_name(), extension.get_info()) {
                    selector.ports =
                        iptables::destination_ports(name.to_bytes(), data).or(selector.ports);
                }
            }
            Ok(ExprOps::Target(extension)) => {
                let name = extension.get_name().unwrap_or_default().to_bytes();
                targets.extend(iptables::nat_target(name).map(Target::Translate));
            }
            _ => {}
        }
        field = loaded;
    }
    (selector, targets)
}

/// Narrows `selector` by the comparison of `field` with `value`.
fn compare(selector: &mut Selector, field: Field, operator: i32, value: &[u8]) {
    match (field, operator, value) {
        (Field::Family, libc::NFT_CMP_EQ, &[family]) => {
            selector.destination = selector.destination.or(family_prefix(family))
        }
        (Field::Protocol, libc::NFT_CMP_EQ, &[protocol]) => selector.protocol = Some(protocol),
        (Field::Destination(size), libc::NFT_CMP_EQ, _) => {
            let mut address = value.to_vec();
            address.resize(size, 0);
            selector.destination =
                parse_ip(&address).map(|ip| Prefix::new(ip, 8 * value.len() as u8));
        }
        (Field::Port, _, &[high, low]) => {
            let port = u16::from_be_bytes([high, low]);
            for (first, last) in selector.ports.get_or_insert_with(|| vec![(0, u16::MAX)]) {
                if matches!(operator, libc::NFT_CMP_EQ | libc::NFT_CMP_GTE | libc::NFT_CMP_GT) {
                    *first = port.max(*first);
                }
                if matches!(operator, libc::NFT_CMP_EQ | libc::NFT_CMP_LTE | libc::NFT_CMP_LT) {
                    *last = port.min(*last);
                }
            }
        }
        _ => {}
    }
}

/// An element of a set or a map.
struct Element {
    /// The key, if it has the size of a port.
    port: Option<u16>,
    /// Whether the key is the first value after an interval.
    ends_interval: bool,
    jump: Option<String>,
}

fn elements(header: &Nfgenmsg, table: &CStr, set: &CStr) -> Option<Vec<Element>> {
    let mut request = Request::new().op_getsetelem_dump(header);
    request.encode().push_table(table).push_set(set);
    let mut elements = Vec::new();
    let listed = netlink::for_each(&request, |(_, list)| {
        for element in list.get_elements().iter().flat_map(|list| list.get_elem()) {
            let flags = element.get_flags().ok().and_then(<[u8]>::last);
            elements.push(Element {
                port: value(element.get_key().ok()).try_into().ok().map(u16::from_be_bytes),
                ends_interval: flags == Some(&(libc::NFT_SET_ELEM_INTERVAL_END as u8)),
                jump: jump(element.get_data().ok()),
            });
        }
    });
    listed.ok().map(|()| elements)
}

/// Returns `None` if the set's keys are not plain ports.
fn port_ranges(elements: &[Element]) -> Option<Vec<(u16, u16)>> {
    let ends = Vec::from_iter(elements.iter().filter(|it| it.ends_interval).flat_map(|it| it.port));
    let range = |element: &Element| {
        let first = element.port?;
        let end = ends.iter().filter(|&&end| end > first).min();
        Some((first, if ends.is_empty() { first } else { end.map_or(u16::MAX, |end| end - 1) }))
    };
    elements.iter().filter(|element| !element.ends_interval).map(range).collect()
}

fn value(data: Option<IterableDataAttrs<'_>>) -> &[u8] {
    data.and_then(|data| data.get_value().ok()).unwrap_or_default()
}

/// Returns the chain that a `jump` or `goto` verdict names.
fn jump(data: Option<IterableDataAttrs>) -> Option<String> {
    data?.get_verdict().ok()?.get_chain().ok().map(text)
}

fn family_prefix(family: u8) -> Option<Prefix> {
    match family.into() {
        libc::NFPROTO_IPV4 => Some(Prefix::new(ANY_IPV4, 0)),
        libc::NFPROTO_IPV6 => Some(Prefix::new(ANY_IPV6, 0)),
        _ => None,
    }
}

fn text(name: &CStr) -> String {
    name.to_string_lossy().into_owned()
}
