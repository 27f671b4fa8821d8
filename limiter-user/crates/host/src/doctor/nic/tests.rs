//! The interface checks, on descriptions of NICs.

use super::*;
use crate::doctor::{Health, device::XdpSupport, host::tests::debian};

fn nic(index: u32, driver: &str) -> Device {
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
    Device { name: name.into(), physical: false, ..nic(index, driver) }
}

fn bonded(mode: u8, hash_policy: u8) -> Vec<Device> {
    let port = |index| Device { master: Some(9), ..nic(index, "ice") };
    vec![
        port(1),
        port(2),
        Device { bond: Some(Bond { mode, hash_policy }), ..stacked("bond0", "bond", 9) },
    ]
}

fn on(interfaces: &str) -> RunOptions {
    RunOptions {
        interfaces: interfaces.split(',').map(Into::into).collect(),
        ..RunOptions::default()
    }
}

/// Returns the first command in the remedy of each problem.
fn remedies(devices: &[Device], options: &RunOptions) -> Vec<String> {
    let findings = check_interfaces(&debian(), devices, options).into_iter();
    let problems = findings.filter(|finding| finding.health != Health::Good);
    problems.map(|problem| problem.remedy.unwrap().split('`').nth(1).unwrap().to_owned()).collect()
}

const NONE: [&str; 0] = [];

#[test]
fn an_ec2_instance_as_it_boots_needs_a_lower_mtu_and_fewer_queues() {
    let ena = |mtu, used, max| Device {
        mtu,
        queues: Some(Queues { used, max }),
        xdp: Some(XdpSupport { native: used * 2 <= max, multi_buffer: false }),
        ..nic(1, "ena")
    };
    let options = RunOptions::default();
    assert_eq!(
        remedies(&[ena(9001, 8, 8)], &options),
        ["ip link set dev eth1 mtu 3498", "ethtool -L eth1 combined 4"]
    );
    assert_eq!(
        remedies(&[ena(3499, 3, 5)], &options),
        ["ip link set dev eth1 mtu 3498", "ethtool -L eth1 combined 2"]
    );
    assert_eq!(remedies(&[ena(3498, 4, 8)], &options), NONE);
    assert_eq!(remedies(&[ena(1500, 1, 1)], &options), ["--xdp-mode generic"]);
    assert_eq!(
        remedies(&[ena(9001, 8, 8)], &RunOptions { mode: XdpMode::Generic, ..options }),
        NONE
    );
}

#[test]
fn amazon_s_own_ena_driver_lifts_the_mtu_limit_in_2_14_and_the_queue_limit_in_2_17() {
    let (mtu, queues) = ("ip link set dev eth1 mtu 3498", "ethtool -L eth1 combined 4");
    for (version, expected) in
        [("2.13.3g\n", &[mtu, queues][..]), ("2.14.0g\n", &[queues]), ("2.17.0g\n", &[])]
    {
        let ena = Device {
            mtu: 9001,
            queues: Some(Queues { used: 8, max: 8 }),
            driver_version: Some(Version::parse(version)),
            ..nic(1, "ena")
        };
        assert_eq!(remedies(&[ena], &on("eth1")), expected, "{version}");
    }
}

#[test]
fn lro_must_be_off_where_the_driver_refuses_xdp_with_it() {
    let with = |driver, offloads: &[&str]| {
        [Device { offloads: offloads.iter().map(|&it| it.into()).collect(), ..nic(1, driver) }]
    };
    let native = on("eth1");
    for driver in ["mlx5_core", "hv_netvsc", "ixgbe"] {
        assert_eq!(remedies(&with(driver, &["rx-lro"]), &native), ["ethtool -K eth1 lro off"]);
        assert_eq!(remedies(&with(driver, &["rx-gro"]), &native), NONE);
    }
    let hardware_gro = with("mlx5_core", &["rx-gro-hw"]);
    assert_eq!(remedies(&hardware_gro, &native), ["ethtool -K eth1 rx-gro-hw off"]);
    assert_eq!(remedies(&hardware_gro, &RunOptions { mode: XdpMode::Generic, ..on("eth1") }), NONE);
    // This driver turns its offloads off by itself.
    assert_eq!(remedies(&with("virtio_net", &["rx-gro-hw"]), &native), NONE);
}

#[test]
fn drivers_that_reset_the_link_on_a_reload_get_a_warning_and_no_failure() {
    let linux = |minor: u8, patch| Host {
        version: Version(6, minor.into()),
        upstream_release: Some(KernelVersion::new(6, minor, patch)),
        ..debian()
    };
    for (driver, host, resets) in [
        ("bnxt_en", linux(12, 0), true),
        ("qede", linux(12, 0), true),
        ("mlx5_core", linux(1, 0), false),
        ("ice", linux(1, 109), true),
        ("ice", linux(1, 110), false),
        ("ice", linux(4, 16), true),
        ("ice", linux(5, 0), false),
    ] {
        let mut devices = bonded(4, 0);
        devices[0].driver = "i40e".into();
        devices[1].driver = driver.into();
        let findings = check_interfaces(&host, &devices, &on("bond0"));
        assert!(findings.iter().all(|finding| finding.health == Health::Good));
        assert_eq!(findings.iter().any(|finding| finding.check == "reload"), resets, "{driver}");
        for (guarded, warns) in [(9, resets), (2, resets), (1, false)] {
            let warnings = reload_warnings(&host, &devices, &[guarded]);
            assert_eq!(warnings.len(), usize::from(warns), "{driver} {guarded}");
        }
    }
}

#[test]
fn virtio_takes_jumbo_frames_only_where_it_says_so() {
    let virtio = |xdp| [Device { mtu: 9000, xdp, ..nic(1, "virtio_net") }];
    assert_eq!(remedies(&virtio(None), &on("eth1")), ["ip link set dev eth1 mtu 3506"]);
    assert_eq!(
        remedies(&virtio(Some(XdpSupport { native: true, multi_buffer: true })), &on("eth1")),
        NONE
    );
}

#[test]
fn virtio_depends_on_its_hypervisor() {
    let offloaded = Device { fixed_offloads: true, ..nic(1, "virtio_net") };
    assert_eq!(remedies(&[offloaded], &on("eth1")), ["ctrl_guest_offloads=on"]);

    let one_queue = [Device { queues: Some(Queues { used: 1, max: 1 }), ..nic(1, "virtio_net") }];
    let findings =
        check_interfaces(&debian(), &one_queue, &RunOptions { transmits: true, ..on("eth1") });
    let queues = findings.iter().find(|finding| finding.check == "queues").unwrap();
    assert!(queues.health == Health::Good && queues.to_string().contains("5 queues"), "{queues}");
}

#[test]
fn what_the_kernel_reports_about_a_driver_overrides_the_list() {
    let says = |native| Some(XdpSupport { native, multi_buffer: false });
    assert_eq!(remedies(&[nic(1, "gve")], &on("eth1")), ["--xdp-mode generic"]);
    assert_eq!(remedies(&[Device { xdp: says(true), ..nic(1, "gve") }], &on("eth1")), NONE);
    assert_eq!(
        remedies(&[Device { xdp: says(false), ..nic(1, "nfp") }], &on("eth1")),
        ["--xdp-mode generic"]
    );
}

#[test]
fn a_vlan_or_a_bridge_is_guarded_on_its_lower_device() {
    let devices = [
        Device { master: Some(3), ..nic(1, "ice") },
        Device { lower: Some(1), ..stacked("eth1.7", "vlan", 2) },
        stacked("br0", "bridge", 3),
    ];
    assert_eq!(remedies(&devices, &on("eth1.7,br0")), ["--interface eth1"; 2]);
    assert_eq!(remedies(&devices, &RunOptions::default()), NONE);
}

#[test]
fn a_bond_is_guarded_whole_or_on_every_port() {
    assert_eq!(remedies(&bonded(4, 1), &RunOptions::default()), NONE);
    assert_eq!(remedies(&bonded(1, 5), &on("bond0")), NONE);
    assert_eq!(
        remedies(&bonded(4, 5), &on("bond0")),
        ["ip link set dev bond0 type bond xmit_hash_policy layer2+3"]
    );
    assert_eq!(remedies(&bonded(6, 0), &on("bond0")), ["--interface eth1,eth2"]);
    assert_eq!(remedies(&bonded(6, 0), &on("eth1,eth2")), NONE);
    assert_eq!(remedies(&bonded(4, 0), &on("eth1")), ["--interface bond0"]);

    let mut mixed = bonded(1, 0);
    mixed[1].driver = "e1000e".into();
    assert_eq!(remedies(&mixed, &on("bond0")), ["--xdp-mode generic"]);
}

#[test]
fn stripped_tags_are_a_problem_only_for_a_policy_that_transmits() {
    let mut devices = bonded(4, 0);
    devices[1].offloads.insert("rx-vlan-hw-parse".into());
    let transmitting = RunOptions { transmits: true, ..on("bond0") };
    assert_eq!(remedies(&devices, &transmitting), NONE);
    devices.push(Device { lower: Some(9), ..stacked("bond0.7", "vlan", 10) });
    assert_eq!(remedies(&devices, &transmitting), ["ethtool -K eth2 rxvlan off"]);
    assert_eq!(remedies(&devices, &on("bond0")), NONE);
}

#[test]
fn another_program_is_found_on_a_bond_and_on_its_ports() {
    for (taken, guarded) in [(0, "bond0"), (2, "bond0"), (2, "eth1,eth2")] {
        let mut devices = bonded(4, 0);
        devices[taken].program = Some(77);
        assert_eq!(remedies(&devices, &on(guarded))[0], "bpftool prog show id 77");
        assert_eq!(remedies(&devices, &RunOptions { own_programs: vec![77], ..on(guarded) }), NONE);
    }
}
