//! A packet that is described and never sent.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use anyhow::{Context, Result, bail, ensure};
use limiter_common::{
    kind::{self, ACK, Kind, SYN, Transport},
    layout::{Socket, Standing},
    packet::{Inner, Packet},
};
use serde::{Deserialize, Serialize};

use crate::{
    compile::trie::{halves, key},
    policy::{IcmpTypes, Only, Payload, TcpFlags, parse_protocol, protocol_name},
};

const DEFAULT_PORT: u16 = 443;
const DEFAULT_SOURCE_PORT: u16 = 49_152;
const DEFAULT_LENGTH: u16 = 100;
/// A client pads its first QUIC datagram to this many bytes.
const QUIC_PAYLOAD: u16 = 1200;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Probe {
    pub from: IpAddr,
    /// `None` until one of the host's own is picked.
    pub to: Option<IpAddr>,
    pub protocol: u8,
    pub port: Option<u16>,
    pub source_port: Option<u16>,
    pub tcp_flags: Option<u8>,
    pub icmp_type: Option<u8>,
    pub quic_initial: bool,
    pub fragment: bool,
    pub length: u16,
    pub payload: Option<Payload>,
    /// Whether it is for a connected socket, or for none. `None` for a socket open to anybody.
    pub connected: Option<bool>,
}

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
            name(protocol)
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
                name(protocol),
                name(other)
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

fn name(protocol: u8) -> String {
    protocol_name(protocol).map_or_else(|| format!("protocol {protocol}"), Into::into)
}

impl Probe {
    /// What the parser would make of it.
    pub fn packet(&self) -> Packet {
        let transport = match *self {
            Self { tcp_flags: Some(flags), .. } => Transport::Tcp { flags },
            Self { icmp_type: Some(message), from: IpAddr::V4(_), .. } => {
                Transport::Icmp { message }
            }
            Self { icmp_type: Some(message), .. } => Transport::Icmpv6 { message },
            Self { quic_initial: true, .. } => Transport::QuicInitial,
            Self { port: Some(_), protocol, .. } => Transport::Ports(protocol),
            Self { protocol, .. } => Transport::Opaque(protocol),
        };
        Packet {
            source: halves(key(self.from)),
            destination: halves(key(self.destination())),
            ends: u64::from(self.port.unwrap_or(0))
                | u64::from(self.source_port.unwrap_or(0)) << 16
                | if self.from.is_ipv6() { Packet::IPV6 } else { 0 },
            kind: Kind::new(transport, if self.fragment { Kind::FRAGMENT } else { 0 }),
            length: self.length.into(),
            inner: self.payload.map_or(Inner::default(), |payload| Inner {
                payload: payload.bytes,
                payload_length: payload.length.into(),
                ..Inner::default()
            }),
        }
    }

    pub fn standing(&self, known: bool) -> Standing {
        let socket = self.connected.map_or(Socket::Open, |connected| {
            if connected { Socket::Connected } else { Socket::None }
        });
        Standing { socket, known }
    }

    fn destination(&self) -> IpAddr {
        self.to.unwrap_or(match self.from {
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        })
    }

    /// Whether it would pass unjudged if it came from the link itself.
    pub fn is_neighbour_discovery(&self) -> bool {
        self.from.is_ipv6() && matches!(self.icmp_type, Some(133..=137))
    }
}

impl fmt::Display for Probe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&name(self.protocol))?;
        match self.tcp_flags {
            Some(0) => f.write_str(" with no flags")?,
            Some(set) => write!(f, " {}", TcpFlags { set, clear: 0 })?,
            None => {}
        }
        if let Some(message) = self.icmp_type {
            write!(f, " type {message}")?;
        }
        f.write_str(match (self.fragment, self.port.is_some() || self.icmp_type.is_some()) {
            (true, true) => " (a first fragment)",
            (true, false) => " (a later fragment)",
            _ if self.quic_initial => " (a QUIC Initial)",
            _ => "",
        })?;
        let port = |port: Option<u16>| port.map(|port| format!(" port {port}")).unwrap_or_default();
        let (from, to) = (port(self.source_port), port(self.port));
        write!(f, " from {}{from} to {}{to}, {} bytes", self.from, self.destination(), self.length)
    }
}
