//! Completes an operator's partial description of a packet.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use limiter_common::abi::kind::{self, ACK, SYN};
use limiter_policy::{IcmpTypes, Only, Payload, TcpFlags, describe_protocol, parse_protocol};

use super::Probe;

const DEFAULT_PORT: u16 = 443;
const DEFAULT_SOURCE_PORT: u16 = 49_152;
const DEFAULT_LENGTH: u16 = 100;
/// A client pads its first QUIC datagram to this many bytes.
const QUIC_PAYLOAD: u16 = 1200;

/// A partial description of a packet, in terms of a policy's match keys.
#[derive(Clone, Debug, Default)]
pub struct PartialProbe {
    pub to: Option<IpAddr>,
    pub protocol: Option<String>,
    pub port: Option<u16>,
    pub source_port: Option<u16>,
    pub tcp_flags: Option<TcpFlags>,
    pub icmp_type: Option<IcmpTypes>,
    pub length: Option<u16>,
    pub only: Option<Only>,
    pub payload: Option<Payload>,
}

impl PartialProbe {
    /// Fills in the defaults. A fragment with no field of a transport header is taken to be a later
    /// fragment.
    pub fn complete(self, from: IpAddr) -> Result<Probe> {
        let (from, to) = (from.to_canonical(), self.to.map(|to| to.to_canonical()));
        ensure!(
            to.is_none_or(|to| to.is_ipv4() == from.is_ipv4()),
            "--from and --to must both be IPv4 or both be IPv6"
        );
        let protocol = self.protocol(from)?;
        let names_port = self.port.or(self.source_port).is_some();
        ensure!(
            !names_port || kind::has_ports(protocol),
            "{} has no ports; leave out --port and --source-port",
            describe_protocol(protocol)
        );
        // A SYN gets no socket lookup, so it would match neither of these.
        let asks_socket = matches!(self.only, Some(Only::Replies | Only::Unsolicited));
        let flags = self.tcp_flags.map_or(if asks_socket { ACK } else { SYN }, |flags| flags.set);
        ensure!(
            self.only != Some(Only::NewConnections) || flags & (SYN | ACK) == SYN,
            "--only new-connections means syn without ack; change --tcp-flags or leave it out"
        );
        let icmp_type = match (&self.icmp_type, from) {
            (None, IpAddr::V4(_)) => Some(&8),
            (None, IpAddr::V6(_)) => Some(&128),
            (Some(types), IpAddr::V4(_)) => types.v4.first(),
            (Some(types), IpAddr::V6(_)) => types.v6.first(),
        };
        let icmp_type =
            *icmp_type.context("that --icmp-type does not exist in the IP version of --from")?;

        let (fragment, quic_initial) =
            (self.only == Some(Only::Fragments), self.only == Some(Only::QuicInitial));
        let has_header =
            !fragment || names_port || self.tcp_flags.is_some() || self.icmp_type.is_some();
        let has_ports = has_header && kind::has_ports(protocol);
        let headers = match from {
            IpAddr::V4(_) => 34,
            IpAddr::V6(_) => 54 + 8 * u16::from(fragment),
        } + match protocol {
            kind::TCP if has_header => 20,
            kind::UDP | kind::ICMP | kind::ICMPV6 if has_header => 8,
            _ => 4 * u16::from(has_ports),
        };
        let usual = if quic_initial { headers + QUIC_PAYLOAD } else { DEFAULT_LENGTH };
        let length = self.length.unwrap_or(usual);
        ensure!(length >= headers, "this packet's headers take {headers} bytes; raise --length");
        Ok(Probe {
            from,
            to,
            protocol,
            port: has_ports.then(|| self.port.unwrap_or(DEFAULT_PORT)),
            source_port: has_ports.then(|| self.source_port.unwrap_or(DEFAULT_SOURCE_PORT)),
            tcp_flags: (has_header && protocol == kind::TCP).then_some(flags),
            icmp_type: (has_header && protocol == icmp_of(from)).then_some(icmp_type),
            quic_initial,
            fragment,
            length,
            payload: self.payload,
            connected: match self.only {
                Some(Only::Replies) => Some(true),
                Some(Only::Unsolicited) => Some(false),
                _ => None,
            },
        })
    }

    /// Returns the protocol that the flags imply, or an error if they disagree.
    fn protocol(&self, from: IpAddr) -> Result<u8> {
        let named = self.protocol.as_deref().map(parse_protocol).transpose()?;
        let named = named.and_then(|all| all.get(&icmp_of(from)).or(all.first()).copied());
        let implied = [
            ("--protocol", named),
            ("--tcp-flags", self.tcp_flags.map(|_| kind::TCP)),
            ("--icmp-type", self.icmp_type.as_ref().map(|_| icmp_of(from))),
            (
                "--only new-connections",
                (self.only == Some(Only::NewConnections)).then_some(kind::TCP),
            ),
            ("--payload-prefix", self.payload.map(|_| kind::UDP)),
            ("--only quic-initial", (self.only == Some(Only::QuicInitial)).then_some(kind::UDP)),
        ];
        let mut implied =
            implied.into_iter().filter_map(|(flag, protocol)| Some((flag, protocol?)));
        let Some((flag, protocol)) = implied.next() else { return Ok(kind::TCP) };
        if let Some((other_flag, other)) = implied.find(|&(_, other)| other != protocol) {
            bail!(
                "{flag} means {} and {other_flag} means {}; leave one out",
                describe_protocol(protocol),
                describe_protocol(other)
            );
        }
        ensure!(
            ![kind::ICMP, kind::ICMPV6].contains(&protocol) || protocol == icmp_of(from),
            "that ICMP is for the other IP version than --from; write --protocol icmp"
        );
        ensure!(
            from.is_ipv4() || ![0, 43, 44, 60].contains(&protocol),
            "{protocol} is an IPv6 extension header, and rules look past those; name what it carries"
        );
        Ok(protocol)
    }
}

fn icmp_of(address: IpAddr) -> u8 {
    if address.is_ipv4() { kind::ICMP } else { kind::ICMPV6 }
}
