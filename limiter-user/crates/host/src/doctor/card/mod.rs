//! Whether the program can attach to an interface, and see all that arrives there.

use super::{
    Device, Host, advice,
    device::{Bond, Queues},
    good, lacking,
};
use crate::{kernel::XdpMode, report::Finding};

/// The drivers with native XDP in Linux 6.1, which cannot be asked. Those of boards are left out.
const NATIVE_DRIVERS: [&str; 25] = [
    "atlantic",
    "bnxt_en",
    "bond",
    "ena",
    "funeth",
    "hv_netvsc",
    "i40e",
    "ice",
    "igb",
    "igc",
    "ixgbe",
    "ixgbevf",
    "mana",
    "mlx4_core",
    "mlx5_core",
    "nfp",
    "nfp_netvf",
    "nicvf",
    "qede",
    "sfc",
    "sfc_siena",
    "tun",
    "veth",
    "vif",
    "virtio_net",
];
const GENERIC: &str = "pass `--xdp-mode generic`, which is slower";

/// How limiter is to run.
#[derive(Default)]
pub struct Plan {
    /// With none, every card and bond that is up.
    pub interfaces: Vec<String>,
    pub mode: XdpMode,
    /// Whether the policy sends packets back.
    pub answers: bool,
    /// The programs of the instance that is running, if any.
    pub own_programs: Vec<u32>,
}

pub fn for_interfaces(host: &Host, devices: &[Device], plan: &Plan) -> Vec<Finding> {
    let visit = Visit { host, devices, plan };
    if plan.interfaces.is_empty() {
        let faces_out = |device: &&Device| {
            device.up
                && device.ethernet
                && (device.physical || device.bond.is_some())
                && visit.bond_of(device).is_none()
        };
        let mut findings: Vec<_> =
            devices.iter().filter(faces_out).flat_map(|device| visit.examine(device)).collect();
        if findings.is_empty() {
            findings.push(advice(
                "interface",
                "no network card is up",
                "name a device with --interface",
            ));
        }
        return findings;
    }
    let examine = |name: &String| match devices.iter().find(|device| device.name == *name) {
        Some(device) => visit.examine(device),
        None => vec![lacking(
            "interface",
            format!("there is no interface named {name:?}"),
            "`ip link` lists them",
        )],
    };
    plan.interfaces.iter().flat_map(examine).collect()
}

struct Visit<'a> {
    host: &'a Host,
    devices: &'a [Device],
    plan: &'a Plan,
}

impl Visit<'_> {
    fn numbered(&self, index: Option<u32>) -> Option<&Device> {
        self.devices.iter().find(|device| Some(device.index) == index)
    }

    fn bond_of(&self, port: &Device) -> Option<&Device> {
        self.numbered(port.master).filter(|master| master.bond.is_some())
    }

    fn ports_of(&self, master: &Device) -> Vec<&Device> {
        self.devices.iter().filter(|port| port.master == Some(master.index)).collect()
    }

    fn examine(&self, device: &Device) -> Vec<Finding> {
        if !device.ethernet && device.name != "lo" {
            let message = format!("{} has no Ethernet headers", device.name);
            return vec![lacking("interface", message, "guard the interface that carries it")];
        }
        // A bond hands its program to each of its ports.
        let cards = if device.bond.is_some() { self.ports_of(device) } else { vec![device] };
        let mut findings = Vec::new();
        if self.plan.mode == XdpMode::Native {
            findings.extend(device.bond.map(|bond| self.bond_mode(device, bond)));
            for card in &cards {
                findings.push(self.driver(card));
                findings.extend(self.mtu(card));
                findings.extend(self.queues(card));
            }
        }
        findings.extend(self.sibling_ports(device));
        findings.extend(cards.iter().filter_map(|card| self.vlan_tags(card)));
        findings.push(self.other_program(device, &cards));
        findings
    }

    fn driver(&self, card: &Device) -> Finding {
        let Device { name, driver, .. } = card;
        let listed = NATIVE_DRIVERS.contains(&driver.as_str());
        // ENA denies having XDP for as long as it has too many queues.
        let native = card.xdp.filter(|_| driver != "ena").map_or(listed, |xdp| xdp.native);
        if card.fixed_offloads {
            return lacking(
                "driver",
                format!(
                    "the hypervisor offloads receiving for {name}, and lets no guest turn that off"
                ),
                format!("give the card `ctrl_guest_offloads=on` in QEMU, or {GENERIC}"),
            );
        }
        if native {
            return good("driver", format!("{name} ({driver}) has native XDP"));
        }
        let mut beneath = self.ports_of(card);
        beneath.extend(self.numbered(card.lower));
        let remedy = match names(&beneath).as_str() {
            "" => GENERIC.into(),
            beneath => format!("guard what carries it with `--interface {beneath}`, or {GENERIC}"),
        };
        match (card.xdp, driver.as_str()) {
            (_, "") => lacking("driver", format!("{name} has no native XDP"), remedy),
            (None, _) if card.physical => lacking(
                "driver",
                format!("{name} ({driver}) is not known to have native XDP"),
                remedy,
            ),
            _ => lacking("driver", format!("{name} ({driver}) has no native XDP"), remedy),
        }
    }

    fn mtu(&self, card: &Device) -> Option<Finding> {
        let Device { name, mtu, .. } = card;
        let jumbo = card.xdp.is_some_and(|xdp| xdp.jumbo);
        // A frame shares its page with XDP's headroom, the kernel's own record, and its headers.
        let most = match card.driver.as_str() {
            _ if jumbo => return None,
            "ena" => self.host.page_size.min(16 << 10) - 598,
            "virtio_net" => self.host.page_size - 590,
            _ if card.physical && *mtu > 1500 => {
                let message = format!("{name}'s driver may refuse XDP at an MTU of {mtu}");
                return Some(advice(
                    "mtu",
                    message,
                    format!("if so, run `ip link set dev {name} mtu 1500`"),
                ));
            }
            _ => return None,
        };
        // A port takes its MTU from its bond.
        let setter = &self.bond_of(card).unwrap_or(card).name;
        Some(match *mtu <= most {
            true => {
                good("mtu", format!("{name}'s MTU of {mtu} is within its driver's {most} for XDP"))
            }
            false => lacking(
                "mtu",
                format!("{name}'s MTU is {mtu}, and under XDP its driver takes at most {most}"),
                format!("run `ip link set dev {setter} mtu {most}`"),
            ),
        })
    }

    fn queues(&self, card: &Device) -> Option<Finding> {
        let (name, Queues { used, most }) = (&card.name, card.queues?);
        let cpus = self.host.cpus;
        Some(match card.driver.as_str() {
            "ena" if used * 2 > most => lacking(
                "queues",
                format!("{name} uses {used} of its {most} queues, and XDP needs half of them"),
                match most / 2 {
                    0 => GENERIC.into(),
                    half => format!("run `ethtool -L {name} combined {half}`"),
                },
            ),
            "virtio_net" if used + cpus > most && self.plan.answers => advice(
                "queues",
                format!("{name} has no spare queue for each CPU, so answers will wait for a lock"),
                format!("give the card `mq=on` and {} queues in the hypervisor", used + cpus),
            ),
            "ena" | "virtio_net" => good("queues", format!("{name} has the queues that XDP needs")),
            _ => return None,
        })
    }

    fn bond_mode(&self, device: &Device, bond: Bond) -> Finding {
        const VLAN_AND_SOURCE_MAC: u8 = 5;
        let name = &device.name;
        let by_port =
            format!("guard its ports with `--interface {}`", names(&self.ports_of(device)));
        match bond {
            // XOR and 802.3ad
            Bond { mode: 2 | 4, hash_policy: VLAN_AND_SOURCE_MAC } => lacking(
                "bond",
                format!("{name} hashes by vlan+srcmac, which XDP cannot"),
                format!(
                    "run `ip link set dev {name} type bond xmit_hash_policy layer2+3`, or {by_port}"
                ),
            ),
            // Those, round-robin and active-backup
            Bond { mode: 0 | 1 | 2 | 4, .. } => {
                good("bond", format!("{name} hands XDP to its ports"))
            }
            _ => lacking("bond", format!("{name} has no native XDP in its mode"), by_port),
        }
    }

    fn sibling_ports(&self, device: &Device) -> Option<Finding> {
        let bond = self.bond_of(device)?;
        let ports = self.ports_of(bond);
        let open = ports.iter().find(|port| !self.plan.interfaces.contains(&port.name))?;
        Some(lacking(
            "bond",
            format!(
                "{} is a port of {}, whose traffic also comes in by {}",
                device.name, bond.name, open.name
            ),
            format!("pass `--interface {}` or `--interface {}`", bond.name, names(&ports)),
        ))
    }

    fn vlan_tags(&self, card: &Device) -> Option<Finding> {
        let carriers = [Some(card.index), self.bond_of(card).map(|bond| bond.index)];
        let vlan = self.devices.iter().find(|upper| {
            upper.driver == "vlan" && upper.lower.is_some() && carriers.contains(&upper.lower)
        })?;
        let (name, vlan) = (&card.name, &vlan.name);
        if !card.strips_vlan_tags {
            return Some(good("vlan", format!("{name} leaves the tags of {vlan} in its frames")));
        }
        let finding = if self.plan.answers { lacking } else { advice };
        Some(finding(
            "vlan",
            format!(
                "{name} strips the tags of {vlan}: limits hold, but answers from XDP would leave untagged"
            ),
            format!("run `ethtool -K {name} rxvlan off`"),
        ))
    }

    /// A program on a bond keeps others off its ports, and the reverse.
    fn other_program(&self, device: &Device, cards: &[&Device]) -> Finding {
        let mut related =
            [device].into_iter().chain(cards.iter().copied()).chain(self.bond_of(device));
        match related.find_map(|taken| Some((&taken.name, taken.program?))) {
            None => good("xdp", format!("no XDP program is on {}", device.name)),
            Some((name, id)) if self.plan.own_programs.contains(&id) => {
                good("xdp", format!("limiter is on {name}"))
            }
            Some((name, id)) if !self.host.missing_capabilities.is_empty() => advice(
                "xdp",
                format!("XDP program {id} is on {name}"),
                "`sudo limiter doctor` tells whether it is limiter",
            ),
            Some((name, id)) => lacking(
                "xdp",
                format!("another XDP program ({id}) is on {name}, and limiter never displaces one"),
                format!(
                    "`bpftool prog show id {id}` names it; stop its owner, or run `ip link set dev {name} xdp off`; \
                     `run --before` can then keep it behind limiter"
                ),
            ),
        }
    }
}

fn names(devices: &[&Device]) -> String {
    devices.iter().map(|device| device.name.as_str()).collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests;
