//! What the kernel says about each network device.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use limiter_policy::printable;

use crate::kernel::netlink::{self, Attributes, Family, LINK};

#[derive(Clone, Debug, Default)]
pub struct Device {
    pub name: String,
    pub index: u32,
    pub up: bool,
    pub ethernet: bool,
    /// A card's driver, or the kind of a virtual device, such as `bond` or `vlan`.
    pub driver: String,
    pub physical: bool,
    pub mtu: u32,
    /// The bond or bridge that it is a port of.
    pub master: Option<u32>,
    /// The device that it is stacked on.
    pub lower: Option<u32>,
    /// Linux tells since 6.3.
    pub xdp: Option<XdpSupport>,
    pub program: Option<u32>,
    pub queues: Option<Queues>,
    pub strips_vlan_tags: bool,
    /// The hypervisor merges or checksums packets, and gives the driver no way to stop that.
    pub fixed_offloads: bool,
    pub bond: Option<Bond>,
}

#[derive(Clone, Copy, Debug)]
pub struct XdpSupport {
    pub native: bool,
    /// Whether a frame may lie in several buffers.
    pub jumbo: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Queues {
    pub used: u32,
    pub most: u32,
}

/// As `linux/if_bonding.h` numbers them.
#[derive(Clone, Copy, Debug)]
pub struct Bond {
    pub mode: u8,
    pub hash_policy: u8,
}

impl Device {
    /// Those of this network namespace.
    pub fn all() -> Result<Vec<Self>> {
        let mut devices = Vec::new();
        netlink::dump::<LINK>(libc::RTM_GETLINK, |fixed, link| devices.push(Self::of(fixed, link)))
            .context("cannot list the network interfaces")?;
        let (ethtool, netdev) = (Family::named("ethtool"), Family::named("netdev"));
        for device in devices.iter_mut().filter(|device| device.ethernet) {
            device.xdp = netdev.and_then(|netdev| xdp_support(netdev, device.index));
            device.queues = ethtool.and_then(|ethtool| queues(ethtool, device.index));
            device.strips_vlan_tags = ethtool
                .is_some_and(|ethtool| has_feature(ethtool, device.index, "rx-vlan-hw-parse"));
        }
        Ok(devices)
    }

    fn of(fixed: &[u8; LINK], link: Attributes) -> Self {
        const XDP_PROGRAM_IDS: [u16; 3] = [5, 6, 7];
        const BOND_MODE: u16 = 1;
        const BOND_HASH_POLICY: u16 = 14;

        let info = link.nested(libc::IFLA_LINKINFO);
        let kind = info.text(libc::IFLA_INFO_KIND);
        let byte = |kind| info.nested(libc::IFLA_INFO_DATA).get(kind)?.first().copied();
        let card = card_in_sysfs(link);
        let driver = card.as_ref().and_then(|card| fs::read_link(card.join("driver")).ok());
        let driver = driver.and_then(|path| Some(path.file_name()?.display().to_string()));
        let features = card.as_ref().and_then(|card| fs::read(card.join("features")).ok());
        Self {
            name: printable(&link.text(libc::IFLA_IFNAME).unwrap_or_default()).to_string(),
            index: netlink::number(&fixed[4..]).unwrap_or(0),
            up: netlink::number(&fixed[8..]).unwrap_or(0) & libc::IFF_UP as u32 != 0,
            ethernet: u16::from_ne_bytes([fixed[2], fixed[3]]) == libc::ARPHRD_ETHER,
            physical: card.is_some(),
            mtu: link.number(libc::IFLA_MTU).unwrap_or(0),
            master: link.number(libc::IFLA_MASTER),
            lower: link.lower_device(),
            program: XDP_PROGRAM_IDS.iter().find_map(|&id| link.nested(libc::IFLA_XDP).number(id)),
            fixed_offloads: driver.as_deref() == Some("virtio_net")
                && features.is_some_and(|bits| has_fixed_offloads(&bits)),
            bond: (byte(BOND_MODE).zip(byte(BOND_HASH_POLICY)))
                .filter(|_| kind.as_deref() == Some("bond"))
                .map(|(mode, hash_policy)| Bond { mode, hash_policy }),
            driver: kind.or(driver).unwrap_or_default(),
            ..Self::default()
        }
    }
}

/// By its bus, since `/sys/class/net` may show another namespace's devices.
fn card_in_sysfs(link: Attributes) -> Option<PathBuf> {
    let bus = link.text(libc::IFLA_PARENT_DEV_BUS_NAME)?;
    Some(format!("/sys/bus/{bus}/devices/{}", link.text(libc::IFLA_PARENT_DEV_NAME)?).into())
}

/// `bits` has a digit for each virtio feature.
fn has_fixed_offloads(bits: &[u8]) -> bool {
    const GUEST_OFFLOADS: [usize; 5] = [1, 7, 8, 9, 10];
    const CONTROL_OF_THEM: usize = 2;
    let has = |bit: usize| bits.get(bit) == Some(&b'1');
    GUEST_OFFLOADS.into_iter().any(has) && !has(CONTROL_OF_THEM)
}

// The numbers below are those of `linux/netdev.h` and `linux/ethtool_netlink.h`.

fn xdp_support(netdev: Family, index: u32) -> Option<XdpSupport> {
    const DEV_GET: u8 = 1;
    const IFINDEX: u16 = 1;
    const XDP_FEATURES: u16 = 3;
    const BASIC: u64 = 1;
    const RX_SG: u64 = 32;
    let answer = netdev.ask(DEV_GET, &netlink::attribute(IFINDEX, &index.to_ne_bytes()))?;
    let features = u64::from_ne_bytes(*Attributes(&answer).get(XDP_FEATURES)?.first_chunk()?);
    Some(XdpSupport { native: features & BASIC != 0, jumbo: features & RX_SG != 0 })
}

fn ask_about(ethtool: Family, command: u8, index: u32) -> Option<Vec<u8>> {
    const HEADER: u16 = 1 | libc::NLA_F_NESTED as u16;
    const DEV_INDEX: u16 = 1;
    let device = netlink::attribute(DEV_INDEX, &index.to_ne_bytes());
    ethtool.ask(command, &netlink::attribute(HEADER, &device))
}

fn queues(ethtool: Family, index: u32) -> Option<Queues> {
    const CHANNELS_GET: u8 = 17;
    const COMBINED_MAX: u16 = 5;
    const COMBINED_COUNT: u16 = 9;
    let answer = ask_about(ethtool, CHANNELS_GET, index)?;
    let answer = Attributes(&answer);
    Some(Queues { used: answer.number(COMBINED_COUNT)?, most: answer.number(COMBINED_MAX)? })
}

fn has_feature(ethtool: Family, index: u32, name: &str) -> bool {
    const FEATURES_GET: u8 = 11;
    const ACTIVE: u16 = 4;
    const BITS: u16 = 3;
    const NAME: u16 = 2;
    let answer = ask_about(ethtool, FEATURES_GET, index).unwrap_or_default();
    let mut active = Attributes(&answer).nested(ACTIVE).nested(BITS).all();
    active.any(|(_, bit)| Attributes(bit).text(NAME).as_deref() == Some(name))
}
