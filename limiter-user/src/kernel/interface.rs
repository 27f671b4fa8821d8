//! Network interfaces, as this process's network namespace sees them.

use anyhow::{Context, Result, bail, ensure};
use nix::{ifaddrs::getifaddrs, sys::socket::LinkAddr};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub index: u32,
}

impl Interface {
    /// An interface whose frames start with an Ethernet header.
    pub fn find(name: &str) -> Result<Self> {
        let devices: Vec<(String, LinkAddr)> = getifaddrs()
            .context("cannot list the network interfaces")?
            .filter_map(|entry| Some((entry.interface_name, *entry.address?.as_link_addr()?)))
            .collect();
        let Ok(index) = nix::net::if_::if_nametoindex(name) else {
            let names: Vec<_> =
                devices.iter().map(|(name, _)| name.escape_debug().to_string()).collect();
            bail!("there is no interface named {name:?}; this host has {}", names.join(", "));
        };
        // A device with no hardware address, such as a tunnel, is not among `devices`.
        let device = devices.iter().find(|(_, address)| address.ifindex() == index as usize);
        ensure!(
            device.is_some_and(|(_, address)| [libc::ARPHRD_ETHER, libc::ARPHRD_LOOPBACK]
                .contains(&address.hatype())),
            "{name} has no Ethernet headers, which limiter needs; guard the interface that carries it instead"
        );
        Ok(Self { name: name.into(), index })
    }
}
