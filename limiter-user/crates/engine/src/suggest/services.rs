//! Tells the host's services from its own connections and from scans of closed ports.

use std::{
    cmp::Reverse,
    collections::BTreeMap,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
};

use anyhow::Result;
use limiter_common::{
    kind::{ACK, RST, SYN, TCP, Transport, UDP},
    packet::{Address, Packet},
};

use super::{
    class::{Service, opens},
    host::Host,
    spool::Spool,
};

/// A flow is forgotten when another takes its place, and is then judged as if newly seen.
const FLOWS: usize = 1 << 20;
const FIRST_UNPRIVILEGED: u16 = 1024;
const FIRST_EPHEMERAL: u16 = 32768;

/// The host's services, busiest first.
pub fn find(spool: &mut Spool, host: &Host) -> Result<Vec<Service>> {
    let mut survey = Survey {
        flows: vec![(0, Flow::Unknown); FLOWS],
        ports: BTreeMap::new(),
        last_asked: None,
        sees_tcp_sent: false,
    };
    spool.walk(|sighting| {
        if host.received(sighting) {
            survey.see(&sighting.packet, Way::In);
        } else if host.sent(sighting) {
            survey.see(&sighting.packet, Way::Out);
        }
    })?;
    Ok(survey.services())
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    In,
    Out,
}

#[derive(Clone, Copy, PartialEq)]
enum Flow {
    Unknown,
    /// A peer opened it.
    Theirs,
    /// It began before the capture did, and the host's end looks like the server's.
    Joined,
    Ours,
}

#[derive(Default)]
struct Evidence {
    /// What peers sent on flows that the host did not open.
    packets: u64,
    served: bool,
    refused: bool,
    /// Whether some peer sent more than a probe would.
    talked: bool,
}

struct Survey {
    flows: Vec<(u32, Flow)>,
    ports: BTreeMap<Service, Evidence>,
    /// The latest datagram, which an ICMP error to its sender most likely answers.
    last_asked: Option<(Address, Service)>,
    sees_tcp_sent: bool,
}

/// Whether, between these two ports, `port` is the client's.
fn is_client(port: u16, other: u16) -> bool {
    [FIRST_UNPRIVILEGED, FIRST_EPHEMERAL].iter().any(|&edge| other < edge && edge <= port)
}

impl Survey {
    fn see(&mut self, packet: &Packet, way: Way) {
        let (peer, port, peer_port) = match way {
            Way::In => (packet.source, packet.port(), packet.source_port()),
            Way::Out => (packet.destination, packet.source_port(), packet.port()),
        };
        let (protocol, flags) = match packet.kind.transport() {
            Some(Transport::Tcp { flags }) => (TCP, flags),
            Some(Transport::Ports(UDP) | Transport::QuicInitial) => (UDP, 0),
            Some(Transport::Icmp { message: 3 } | Transport::Icmpv6 { message: 1 }) => {
                if let Some((_, service)) = self.last_asked.filter(|it| it.0 == peer) {
                    self.ports.entry(service).or_default().refused |= way == Way::Out;
                }
                return;
            }
            _ => return,
        };
        let service = Service { protocol, port };
        self.sees_tcp_sent |= protocol == TCP && way == Way::Out;

        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one((service, peer, peer_port));
        let (mark, place) = ((hash >> 32) as u32, &mut self.flows[hash as usize % FLOWS]);
        let before = if place.0 == mark { place.1 } else { Flow::Unknown };
        let flow = match (protocol, before, way) {
            (TCP, _, _) if flags & SYN != 0 && opens(flags) == (way == Way::In) => Flow::Theirs,
            (TCP, _, _) if flags & SYN != 0 => Flow::Ours,
            (TCP, Flow::Unknown, _) if is_client(peer_port, port) => Flow::Joined,
            (TCP, Flow::Unknown, _) => Flow::Ours,
            (_, Flow::Unknown, Way::In) if !is_client(port, peer_port) => Flow::Theirs,
            // The question may have come just before the capture began.
            (_, Flow::Unknown, Way::Out) if is_client(peer_port, port) => Flow::Joined,
            (_, Flow::Unknown, _) => Flow::Ours,
            _ => before,
        };
        *place = (mark, flow);
        if flow == Flow::Ours {
            return;
        }

        let evidence = self.ports.entry(service).or_default();
        match way {
            Way::Out if flags & RST != 0 => evidence.refused = true,
            Way::Out => evidence.served |= protocol == TCP || before != Flow::Unknown,
            Way::In => {
                evidence.packets += 1;
                evidence.talked |= flags & (SYN | ACK | RST) == ACK && before != Flow::Unknown;
                if protocol == UDP {
                    self.last_asked = Some((peer, service));
                }
            }
        }
    }

    /// An answer proves a service. Where none can be expected, the peers' behaviour has to do.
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
