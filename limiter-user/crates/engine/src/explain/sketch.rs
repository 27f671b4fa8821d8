//! Makes a whole packet of the little that somebody says about one.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use limiter_common::abi::kind::{self, ACK, SYN};
use limiter_policy::{IcmpTypes, Only, Payload, TcpFlags, describe_protocol, parse_protocol};

use crate::report::Probe;

const DEFAULT_PORT: u16 = 443;
const DEFAULT_SOURCE_PORT: u16 = 49_152;
const DEFAULT_LENGTH: u16 = 100;
/// A client pads its first QUIC datagram to this many bytes.
const QUIC_PAYLOAD: u16 = 1200;

/// As much of a packet as somebody cared to say, in the words of the match keys.
#[derive(Clone, Debug, Default)]
pub struct Sketch {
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

impl Sketch {
    /// Fills in what was left unsaid. A fragment with nothing from a transport header is a later one.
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
        // No socket is asked about a SYN, so one would match neither of these.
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
        let headed =
            !fragment || names_port || self.tcp_flags.is_some() || self.icmp_type.is_some();
        let ported = headed && kind::has_ports(protocol);
        let headers = match from {
            IpAddr::V4(_) => 34,
            IpAddr::V6(_) => 54 + 8 * u16::from(fragment),
        } + match protocol {
            kind::TCP if headed => 20,
            kind::UDP | kind::ICMP | kind::ICMPV6 if headed => 8,
            _ => 4 * u16::from(ported),
        };
        let usual = if quic_initial { headers + QUIC_PAYLOAD } else { DEFAULT_LENGTH };
        let length = self.length.unwrap_or(usual);
        ensure!(length >= headers, "this packet's headers take {headers} bytes; raise --length");
        Ok(Probe {
            from,
            to,
            protocol,
            port: ported.then(|| self.port.unwrap_or(DEFAULT_PORT)),
            source_port: ported.then(|| self.source_port.unwrap_or(DEFAULT_SOURCE_PORT)),
            tcp_flags: (headed && protocol == kind::TCP).then_some(flags),
            icmp_type: (headed && protocol == icmp_of(from)).then_some(icmp_type),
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

    /// The one protocol that all the flags agree on.
    fn protocol(&self, from: IpAddr) -> Result<u8> {
        let named = self.protocol.as_deref().map(parse_protocol).transpose()?;
        let named = named.and_then(|all| all.get(&icmp_of(from)).or(all.first()).copied());
        let claims = [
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
        let mut claims = claims.into_iter().filter_map(|(flag, claim)| Some((flag, claim?)));
        let Some((flag, protocol)) = claims.next() else { return Ok(kind::TCP) };
        if let Some((rival, other)) = claims.find(|&(_, other)| other != protocol) {
            bail!(
                "{flag} means {} and {rival} means {}; leave one out",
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
