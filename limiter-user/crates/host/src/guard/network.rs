//! The part of the host's network that lies behind the guarded interfaces.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Result;

use crate::kernel::netlink::{self, Attributes, LINK};

/// The sizes of `ifaddrmsg`, `rtmsg` and `rtnexthop`.
const ADDRESS: usize = 8;
const ROUTE: usize = 12;
const NEXT_HOP: usize = 8;
/// A gateway of another family than its route's.
const RTA_VIA: u16 = 18;

pub struct Network {
    /// The guarded interfaces, and the VLANs, bridges and bonds that get packets through them.
    devices: BTreeSet<u32>,
    pub(super) addresses: Vec<Address>,
}

pub(super) struct Address {
    pub ip: IpAddr,
    pub leased: bool,
}

impl Network {
    pub fn behind(guarded: impl IntoIterator<Item = u32>) -> Result<Self> {
        let mut feeds = Vec::new();
        netlink::dump::<LINK>(libc::RTM_GETLINK, |fixed, link| {
            let index = netlink::number(&fixed[4..]).unwrap_or(0);
            feeds.extend(link.lower_device().map(|lower| (lower, index)));
            feeds.extend(link.number(libc::IFLA_MASTER).map(|master| (index, master)));
        })?;
        let mut devices = BTreeSet::from_iter(guarded);
        while let Some(&(_, upper)) =
            feeds.iter().find(|(lower, upper)| devices.contains(lower) && !devices.contains(upper))
        {
            devices.insert(upper);
        }

        let mut addresses = Vec::new();
        netlink::dump::<ADDRESS>(
            libc::RTM_GETADDR,
            |&[_, length, flags, _, index @ ..], address| {
                if devices.contains(&u32::from_ne_bytes(index))
                    && let Some(ip) =
                        address.address(libc::IFA_LOCAL).or(address.address(libc::IFA_ADDRESS))
                {
                    // Router advertisements give out addresses that expire too, but in a /64.
                    let expires = u32::from(flags) & libc::IFA_F_PERMANENT == 0;
                    addresses
                        .push(Address { ip, leased: expires && (ip.is_ipv4() || length == 128) });
                }
            },
        )?;
        Ok(Self { devices, addresses })
    }

    /// The address of ours that `peer` most likely sends to.
    pub fn address_for(&self, peer: IpAddr) -> Option<IpAddr> {
        let routed = route_to(peer, None).and_then(|(_, own)| own).filter(|&own| self.owns(own));
        let own = self.addresses.iter().map(|address| address.ip);
        let own = own.filter(|own| own.is_ipv4() == peer.is_ipv4());
        routed.or(own.min_by_key(|&own| is_link_local(own) != is_link_local(peer)))
    }

    /// Whether packets from `peer` come in this way, going by the route back to it.
    pub(super) fn carries(&self, peer: IpAddr, own: Option<IpAddr>) -> bool {
        // A link-local address has a route on every link.
        if is_link_local(peer) {
            return own.is_none_or(|own| self.owns(own));
        }
        match route_to(peer, own).or_else(|| route_to(peer, None)) {
            Some((device, _)) => self.devices.contains(&device),
            None => own.is_some_and(|own| self.owns(own)),
        }
    }

    /// The next hops of the default routes, in every routing table.
    pub(super) fn gateways(&self) -> Result<BTreeSet<IpAddr>> {
        let mut gateways = BTreeSet::new();
        let mut note = |device: Option<u32>, hop: Attributes| {
            if device.is_some_and(|device| self.devices.contains(&device)) {
                let via = || netlink::address(hop.get(RTA_VIA)?.get(2..)?);
                gateways.extend(hop.address(libc::RTA_GATEWAY).or_else(via));
            }
        };
        netlink::dump::<ROUTE>(libc::RTM_GETROUTE, |&[_, prefix_length, ..], route| {
            if prefix_length != 0 {
                return;
            }
            note(route.number(libc::RTA_OIF), route);
            let mut hops = route.get(libc::RTA_MULTIPATH).unwrap_or_default();
            while let Some(&length) = hops.first_chunk()
                && let Some(hop) = hops.split_off(..usize::from(u16::from_ne_bytes(length)))
                && let Some((fixed, attributes)) = hop.split_at_checked(NEXT_HOP)
            {
                note(netlink::number(&fixed[4..]), Attributes(attributes));
            }
        })?;
        Ok(gateways)
    }

    fn owns(&self, ip: IpAddr) -> bool {
        self.addresses.iter().any(|address| address.ip == ip)
    }
}

pub(super) fn is_link_local(ip: IpAddr) -> bool {
    matches!(ip, IpAddr::V6(v6) if v6.is_unicast_link_local())
}

/// The device and the source address that a packet would leave with. None is sent.
fn route_to(peer: IpAddr, own: Option<IpAddr>) -> Option<(u32, Option<IpAddr>)> {
    let (family, bits) = if peer.is_ipv4() { (libc::AF_INET, 32) } else { (libc::AF_INET6, 128) };
    let mut fixed = [0; ROUTE];
    fixed[..3].copy_from_slice(&[family as u8, bits, own.map_or(0, |_| bits)]);
    let ends = own.map(|own| (libc::RTA_SRC, own)).into_iter().chain([(libc::RTA_DST, peer)]);
    let mut found = None;
    netlink::get(libc::RTM_GETROUTE, fixed, ends, |_, route| {
        found =
            route.number(libc::RTA_OIF).map(|device| (device, route.address(libc::RTA_PREFSRC)));
    })
    .ok()?;
    found
}
