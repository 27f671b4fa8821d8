//! Tells whose traffic a capture holds.

use std::{cmp::Reverse, collections::HashMap, net::IpAddr};

use anyhow::{Result, bail, ensure};
use limiter_common::kind::{Transport, UDP};
use limiter_policy::Prefix;
use serde::Serialize;

use super::{
    class::opens,
    spool::{Sighting, Spool},
};

/// The addresses counted at once. One that is in a fair share of the packets is never lost.
const TRACKED: usize = 1 << 14;

#[derive(Clone, Debug, Serialize)]
pub struct Host {
    /// Empty when the capture marks what was sent: all else is then the host's.
    pub addresses: Vec<Prefix>,
    pub basis: Basis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Basis {
    Given,
    Direction,
    Inferred,
}

impl Host {
    pub(super) fn received(&self, sighting: &Sighting) -> bool {
        !sighting.marked_sent() && (self.addresses.is_empty() || self.has(sighting.destination()))
    }

    pub(super) fn sent(&self, sighting: &Sighting) -> bool {
        sighting.marked_sent() || self.has(sighting.source())
    }

    fn has(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|prefix| prefix.contains(address))
    }

    /// The address of each family that most packets have at one end.
    pub(super) fn infer(spool: &mut Spool) -> Result<Self> {
        let mut families = [Census::default(), Census::default()];
        spool.walk(|sighting| families[sighting.packet.family()].count(sighting))?;
        families.sort_by_key(|census| Reverse(census.packets));
        let [main, other] = families;
        let Some(address) = main.host() else {
            ensure!(main.packets > 0, "it holds only broadcasts and multicasts; pass --host");
            let candidates = (main.ranked().into_iter().take(5)).map(|(address, part)| {
                format!("\n  --host {address}  (received {} packets)", part.received)
            });
            bail!(
                "cannot tell which address is the host's; name it, or each of them:{}",
                candidates.collect::<String>()
            );
        };
        let mut addresses =
            Vec::from_iter([address].into_iter().chain(other.host()).map(Prefix::from));
        addresses.sort();
        Ok(Self { addresses, basis: Basis::Inferred })
    }
}

/// An address's part in the traffic.
#[derive(Clone, Copy, Default)]
struct Part {
    packets: u64,
    received: u64,
    /// Whether it was sent what clients send to servers.
    serves: bool,
}

#[derive(Default)]
struct Census {
    packets: u64,
    parts: HashMap<IpAddr, Part>,
}

impl Census {
    fn count(&mut self, sighting: &Sighting) {
        let (packet, destination) = (&sighting.packet, sighting.destination());
        if destination.is_multicast() || destination == IpAddr::from([255; 4]) {
            return;
        }
        if self.parts.len() >= TRACKED {
            // At most half of the addresses can be in more packets than this.
            let few = 4 * self.packets / TRACKED as u64;
            self.parts.retain(|_, part| part.packets > few);
        }
        self.packets += 1;
        if sighting.source() != destination {
            self.parts.entry(sighting.source()).or_default().packets += 1;
        }
        let part = self.parts.entry(destination).or_default();
        part.packets += 1;
        part.received += 1;
        part.serves |= match packet.kind.transport() {
            Some(Transport::Tcp { flags }) => opens(flags),
            Some(other) => other.protocol() == UDP && packet.port() < packet.source_port(),
            None => false,
        };
    }

    fn ranked(&self) -> Vec<(IpAddr, Part)> {
        let parts = self.parts.iter().map(|(&address, &part)| (address, part));
        let mut ranked: Vec<_> = parts.filter(|(_, part)| part.received > 0).collect();
        ranked.sort_by_key(|&(address, part)| (Reverse(part.packets), address));
        ranked
    }

    /// In a conversation of two, both are in every packet, and the host is the one that serves.
    fn host(&self) -> Option<IpAddr> {
        let mut leaders = self.ranked();
        let most = leaders.first()?.1.packets;
        leaders.retain(|(_, it)| it.packets * 3 >= self.packets * 2 && it.packets * 10 >= most * 9);
        if leaders.len() > 1 {
            leaders.retain(|(_, part)| part.serves);
        }
        if let [(address, _)] = leaders[..] { Some(address) } else { None }
    }
}
