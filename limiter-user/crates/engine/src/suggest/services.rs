//! Tells the host's services from its own connections and from scans of closed ports.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use anyhow::Result;
use limiter_common::abi::{
    Address, Packet,
    kind::{ACK, RST, SYN, TCP, Transport, UDP},
};

use super::{
    class::{Service, is_syn},
    host::Host,
    spool::Spool,
};

/// The size of the flow table. A flow that is lost to a hash collision counts as new again.
const FLOWS: usize = 1 << 20;
const FIRST_UNPRIVILEGED: u16 = 1024;
const FIRST_EPHEMERAL: u16 = 32768;

/// Returns the host's services, busiest first.
pub(super) fn find(spool: &mut Spool, host: &Host) -> Result<Vec<Service>> {
    let mut tracker = FlowTracker {
        flows: vec![(0, Flow::Unknown); FLOWS],
        ports: BTreeMap::new(),
        last_datagram: None,
        sees_tcp_sent: false,
    };
    spool.walk(|spooled| {
        if host.received(spooled) {
            tracker.see(&spooled.packet, Direction::In);
        } else if host.sent(spooled) {
            tracker.see(&spooled.packet, Direction::Out);
        }
    })?;
    Ok(tracker.services())
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    In,
    Out,
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Unknown,
    /// A peer opened the flow.
    Inbound,
    /// The flow began before the capture did, and the host's end looks like the server's.
    MidStream,
    /// The host opened the flow.
    Outbound,
}

#[derive(Default)]
struct Evidence {
    /// The packets that peers sent on flows that the host did not open.
    packets: u64,
    served: bool,
    refused: bool,
    /// Whether some peer sent more than a probe would.
    talked: bool,
}

struct FlowTracker {
    /// Each flow, with a fingerprint of its hash.
    flows: Vec<(u32, Flow)>,
    ports: BTreeMap<Service, Evidence>,
    /// The latest datagram, which an ICMP error to its sender most likely answers.
    last_datagram: Option<(Address, Service)>,
    sees_tcp_sent: bool,
}

/// Returns true if `port` looks like the client's port and `other` like the server's.
fn is_client(port: u16, other: u16) -> bool {
    [FIRST_UNPRIVILEGED, FIRST_EPHEMERAL].iter().any(|&edge| other < edge && edge <= port)
}

impl FlowTracker {
    fn see(&mut self, packet: &Packet, direction: Direction) {
        let (peer, port, peer_port) = match direction {
            Direction::In => (packet.source, packet.port(), packet.source_port()),
            Direction::Out => (packet.destination, packet.source_port(), packet.port()),
        };
        let (protocol, flags) = match packet.kind.transport() {
            Some(Transport::Tcp { flags }) => (TCP, flags),
            Some(Transport::Ports(UDP) | Transport::QuicInitial) => (UDP, 0),
            Some(Transport::Icmp { message: 3 } | Transport::Icmpv6 { message: 1 }) => {
                if let Some((_, service)) = self.last_datagram.filter(|it| it.0 == peer) {
                    self.ports.entry(service).or_default().refused |= direction == Direction::Out;
                }
                return;
            }
            _ => return,
        };
        let service = Service { protocol, port };
        self.sees_tcp_sent |= protocol == TCP && direction == Direction::Out;

        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((service, peer, peer_port));
        let (fingerprint, place) = ((hash >> 32) as u32, &mut self.flows[hash as usize % FLOWS]);
        let before = if place.0 == fingerprint { place.1 } else { Flow::Unknown };
        let flow = match (protocol, before, direction) {
            (TCP, _, _) if flags & SYN != 0 && is_syn(flags) == (direction == Direction::In) => {
                Flow::Inbound
            }
            (TCP, _, _) if flags & SYN != 0 => Flow::Outbound,
            (TCP, Flow::Unknown, _) if is_client(peer_port, port) => Flow::MidStream,
            (TCP, Flow::Unknown, _) => Flow::Outbound,
            (_, Flow::Unknown, Direction::In) if !is_client(port, peer_port) => Flow::Inbound,
            // The request may have come just before the capture began.
            (_, Flow::Unknown, Direction::Out) if is_client(peer_port, port) => Flow::MidStream,
            (_, Flow::Unknown, _) => Flow::Outbound,
            _ => before,
        };
        *place = (fingerprint, flow);
        if flow == Flow::Outbound {
            return;
        }

        let evidence = self.ports.entry(service).or_default();
        match direction {
            Direction::Out if flags & RST != 0 => evidence.refused = true,
            Direction::Out => evidence.served |= protocol == TCP || before != Flow::Unknown,
            Direction::In => {
                evidence.packets += 1;
                evidence.talked |= flags & (SYN | ACK | RST) == ACK && before != Flow::Unknown;
                if protocol == UDP {
                    self.last_datagram = Some((peer, service));
                }
            }
        }
    }

    /// A port is a service if the host answered on it. If the capture cannot show an answer, the
    /// peers' packets decide.
    fn services(&self) -> Vec<Service> {
        let received = |protocol| -> u64 {
            let ports = self.ports.iter().filter(|(service, _)| service.protocol == protocol);
            ports.map(|(_, evidence)| evidence.packets).sum()
        };
        let (tcp, udp) = (received(TCP), received(UDP));
        let sees_talk = self.ports.values().any(|evidence| evidence.talked);
        let is_open = |service: &Service, it: &Evidence| {
            let is_busy = |all| it.packets >= 10 && it.packets * 100 >= all;
            match service.protocol {
                _ if it.served => it.packets > 0,
                TCP if self.sees_tcp_sent => false,
                TCP if sees_talk => it.talked,
                TCP => is_busy(tcp),
                _ => is_busy(udp) && !it.refused,
            }
        };
        let mut open: Vec<_> = self.ports.iter().filter(|(port, it)| is_open(port, it)).collect();
        open.sort_by_key(|(_, evidence)| Reverse(evidence.packets));
        open.into_iter().map(|(&service, _)| service).collect()
    }
}
