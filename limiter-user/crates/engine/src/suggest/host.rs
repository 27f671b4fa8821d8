//! Finds out which addresses in a capture belong to the host.

use std::{cmp::Reverse, net::IpAddr};

use anyhow::{Result, bail, ensure};
use limiter_common::abi::kind::{Transport, UDP};
use limiter_policy::Prefix;
use serde::Serialize;

use super::{
    class::is_syn,
    spool::{Spool, SpooledPacket},
};
use crate::sketch::HeavyHitters;

/// How many addresses are counted at once. One that is in a fair share of the packets is kept.
const TRACKED: usize = 1 << 14;

#[derive(Clone, Debug, Serialize)]
pub struct Host {
    /// Empty if the capture marks sent packets, since all others were then received by the host.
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
    pub(super) fn received(&self, spooled: &SpooledPacket) -> bool {
        !spooled.marked_sent() && (self.addresses.is_empty() || self.has(spooled.destination()))
    }

    pub(super) fn sent(&self, spooled: &SpooledPacket) -> bool {
        spooled.marked_sent() || self.has(spooled.source())
    }

    fn has(&self, address: IpAddr) -> bool {
        self.addresses.iter().any(|prefix| prefix.contains(address))
    }

    /// Picks, in each family, the address that most packets have at one end.
    pub(super) fn infer(spool: &mut Spool) -> Result<Self> {
        let mut families = [AddressCounts::new(), AddressCounts::new()];
        spool.walk(|spooled| families[spooled.packet.family()].count(spooled))?;
        families.sort_by_key(|counts| Reverse(counts.packets));
        let [main, other] = families;
        let Some(address) = main.host() else {
            ensure!(main.packets > 0, "it holds only broadcasts and multicasts; pass --host");
            let candidates = (main.ranked().into_iter().take(5)).map(|(address, share)| {
                format!("\n  --host {address}  (received {} packets)", share.received)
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

/// The packets that have one address at either end.
#[derive(Clone, Copy, Default)]
struct Share {
    packets: u64,
    received: u64,
    /// Whether the address received what clients send to servers.
    serves: bool,
}

/// The packets of one address family, by address.
struct AddressCounts {
    packets: u64,
    shares: HeavyHitters<IpAddr, Share>,
}

impl AddressCounts {
    fn new() -> Self {
        Self { packets: 0, shares: HeavyHitters::new(TRACKED) }
    }

    fn count(&mut self, spooled: &SpooledPacket) {
        let (packet, destination) = (&spooled.packet, spooled.destination());
        if destination.is_multicast() || destination == IpAddr::from([255; 4]) {
            return;
        }
        self.packets += 1;
        if spooled.source() != destination {
            self.shares.add(spooled.source(), 1, |share| share.packets += 1);
        }
        let serves = match packet.kind.transport() {
            Some(Transport::Tcp { flags }) => is_syn(flags),
            Some(other) => other.protocol() == UDP && packet.port() < packet.source_port(),
            None => false,
        };
        self.shares.add(destination, 1, |share| {
            share.packets += 1;
            share.received += 1;
            share.serves |= serves;
        });
    }

    fn ranked(&self) -> Vec<(IpAddr, Share)> {
        let shares = self.shares.iter().map(|(&address, &share)| (address, share));
        let mut ranked: Vec<_> = shares.filter(|(_, share)| share.received > 0).collect();
        ranked.sort_by_key(|&(address, share)| (Reverse(share.packets), address));
        ranked
    }

    /// Returns the address that is in nearly every packet. If two are, it picks the server.
    fn host(&self) -> Option<IpAddr> {
        let mut leaders = self.ranked();
        let most = leaders.first()?.1.packets;
        leaders.retain(|(_, it)| it.packets * 3 >= self.packets * 2 && it.packets * 10 >= most * 9);
        if leaders.len() > 1 {
            leaders.retain(|(_, share)| share.serves);
        }
        if let [(address, _)] = leaders[..] { Some(address) } else { None }
    }
}
