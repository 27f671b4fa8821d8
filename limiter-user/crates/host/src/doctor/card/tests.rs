use super::*;
use crate::{
    doctor::{device::XdpSupport, host::tests::debian},
    report::Health,
};

fn card(index: u32, driver: &str) -> Device {
    let (name, driver) = (format!("eth{index}"), driver.into());
    Device {
        name,
        index,
        driver,
        up: true,
        ethernet: true,
        physical: true,
        mtu: 1500,
        ..Device::default()
    }
}

fn stacked(name: &str, driver: &str, index: u32) -> Device {
    Device { name: name.into(), physical: false, ..card(index, driver) }
}

fn bonded(mode: u8, hash_policy: u8) -> Vec<Device> {
    let port = |index| Device { master: Some(9), ..card(index, "ice") };
    vec![
        port(1),
        port(2),
        Device { bond: Some(Bond { mode, hash_policy }), ..stacked("bond0", "bond", 9) },
    ]
}

fn on(interfaces: &str) -> Plan {
    Plan { interfaces: interfaces.split(',').map(Into::into).collect(), ..Plan::default() }
}

/// The first command in the remedy of each fault.
fn mends(devices: &[Device], plan: &Plan) -> Vec<String> {
    let findings = for_interfaces(&debian(), devices, plan).into_iter();
    let faults = findings.filter(|finding| finding.health != Health::Good);
    faults.map(|fault| fault.remedy.unwrap().split('`').nth(1).unwrap().to_owned()).collect()
}

const NONE: [&str; 0] = [];

#[test]
fn an_ec2_instance_as_it_boots_needs_a_lower_mtu_and_fewer_queues() {
    let ena = |mtu, used, most| Device {
        mtu,
        queues: Some(Queues { used, most }),
        xdp: Some(XdpSupport { native: used * 2 <= most, jumbo: false }),
        ..card(1, "ena")
    };
    let plan = Plan::default();
    assert_eq!(
        mends(&[ena(9001, 8, 8)], &plan),
        ["ip link set dev eth1 mtu 3498", "ethtool -L eth1 combined 4"]
    );
    assert_eq!(
        mends(&[ena(3499, 3, 5)], &plan),
        ["ip link set dev eth1 mtu 3498", "ethtool -L eth1 combined 2"]
    );
    assert_eq!(mends(&[ena(3498, 4, 8)], &plan), NONE);
    assert_eq!(mends(&[ena(1500, 1, 1)], &plan), ["--xdp-mode generic"]);
    assert_eq!(mends(&[ena(9001, 8, 8)], &Plan { mode: XdpMode::Generic, ..plan }), NONE);
}

#[test]
fn virtio_takes_jumbo_frames_only_where_it_says_so() {
    let virtio = |xdp| [Device { mtu: 9000, xdp, ..card(1, "virtio_net") }];
    assert_eq!(mends(&virtio(None), &on("eth1")), ["ip link set dev eth1 mtu 3506"]);
    assert_eq!(mends(&virtio(Some(XdpSupport { native: true, jumbo: true })), &on("eth1")), NONE);
}

#[test]
fn virtio_depends_on_its_hypervisor() {
    let offloaded = Device { fixed_offloads: true, ..card(1, "virtio_net") };
    assert_eq!(mends(&[offloaded], &on("eth1")), ["ctrl_guest_offloads=on"]);

    let one_queue = [Device { queues: Some(Queues { used: 1, most: 1 }), ..card(1, "virtio_net") }];
    let findings = for_interfaces(&debian(), &one_queue, &Plan { answers: true, ..on("eth1") });
    let queues = findings.iter().find(|finding| finding.check == "queues").unwrap();
    assert!(queues.health == Health::Good && queues.to_string().contains("5 queues"), "{queues}");
}

#[test]
fn the_kernels_word_on_a_driver_counts_for_more_than_the_list() {
    let says = |native| Some(XdpSupport { native, jumbo: false });
    assert_eq!(mends(&[card(1, "gve")], &on("eth1")), ["--xdp-mode generic"]);
    assert_eq!(mends(&[Device { xdp: says(true), ..card(1, "gve") }], &on("eth1")), NONE);
    assert_eq!(
        mends(&[Device { xdp: says(false), ..card(1, "nfp") }], &on("eth1")),
        ["--xdp-mode generic"]
    );
}

#[test]
fn a_vlan_or_a_bridge_is_guarded_from_beneath() {
    let devices = [
        Device { master: Some(3), ..card(1, "ice") },
        Device { lower: Some(1), ..stacked("eth1.7", "vlan", 2) },
        stacked("br0", "bridge", 3),
    ];
    assert_eq!(mends(&devices, &on("eth1.7,br0")), ["--interface eth1"; 2]);
    assert_eq!(mends(&devices, &Plan::default()), NONE);
}

#[test]
fn a_bond_is_guarded_whole_or_on_every_port() {
    assert_eq!(mends(&bonded(4, 1), &Plan::default()), NONE);
    assert_eq!(mends(&bonded(1, 5), &on("bond0")), NONE);
    assert_eq!(
        mends(&bonded(4, 5), &on("bond0")),
        ["ip link set dev bond0 type bond xmit_hash_policy layer2+3"]
    );
    assert_eq!(mends(&bonded(6, 0), &on("bond0")), ["--interface eth1,eth2"]);
    assert_eq!(mends(&bonded(6, 0), &on("eth1,eth2")), NONE);
    assert_eq!(mends(&bonded(4, 0), &on("eth1")), ["--interface bond0"]);

    let mut mixed = bonded(1, 0);
    mixed[1].driver = "e1000e".into();
    assert_eq!(mends(&mixed, &on("bond0")), ["--xdp-mode generic"]);
}

#[test]
fn stripped_tags_are_a_fault_only_for_a_policy_that_answers() {
    let mut devices = bonded(4, 0);
    devices[1].strips_vlan_tags = true;
    let answering = Plan { answers: true, ..on("bond0") };
    assert_eq!(mends(&devices, &answering), NONE);
    devices.push(Device { lower: Some(9), ..stacked("bond0.7", "vlan", 10) });
    assert_eq!(mends(&devices, &answering), ["ethtool -K eth2 rxvlan off"]);
    assert_eq!(mends(&devices, &on("bond0")), NONE);
}

#[test]
fn another_program_is_found_on_a_bond_and_on_its_ports() {
    for (taken, guarded) in [(0, "bond0"), (2, "bond0"), (2, "eth1,eth2")] {
        let mut devices = bonded(4, 0);
        devices[taken].program = Some(77);
        assert_eq!(mends(&devices, &on(guarded))[0], "bpftool prog show id 77");
        assert_eq!(mends(&devices, &Plan { own_programs: vec![77], ..on(guarded) }), NONE);
    }
}
