//! Installs, upgrades and purges the package under a real systemd, in a disposable guest.

use std::{fs, process::Command};

use limiter_lab::{Flood, Process, etcd::Cluster, packet::udp};
use limiter_tests::{
    daemon::{Hook, Instance, in_guest, program_id, wait_until},
    scene::rules::deny,
};

use crate::{deb, run};

const POLICY: &str = "/etc/limiter/policy.toml";

#[track_caller]
fn systemctl(arguments: &str) -> String {
    if !arguments.starts_with("show") {
        println!("systemctl {arguments}");
    }
    let output = Command::new("systemctl").args(arguments.split(' ')).output().unwrap();
    if !output.status.success() {
        let journal = run(Command::new("journalctl").args(["--lines=30", "--output=cat"]));
        panic!("systemctl {arguments}: {}\n{journal}", String::from_utf8_lossy(&output.stderr));
    }
    String::from_utf8_lossy(&output.stdout).trim().into()
}

fn property(name: &str) -> String {
    systemctl(&format!("show limiter --value --property={name}"))
}

fn install() {
    println!("dpkg --install");
    run(Command::new("dpkg").args(["--no-triggers", "--force-unsafe-io", "--install"]).arg(deb()));
}

/// Puts a unit in the test's namespace, with longer timeouts. Nothing else differs from a real host.
fn join_namespace(unit: &str, process: &Process) {
    let directory = format!("/run/systemd/system/{unit}.service.d");
    let drop_in =
        format!("[Service]\nNetworkNamespacePath=/proc/{}/ns/net\nTimeoutSec=600\n", process.id());
    fs::create_dir_all(&directory).unwrap();
    fs::write(directory + "/wire.conf", drop_in).unwrap();
}

fn assert_allocator_becomes_leader(host: &Instance) {
    let etcd = Cluster::start(&host.wire.host.namespace, host.wire.host.ipv4, 1).unwrap();
    fs::write("/etc/default/limiter-control", format!("ARGS=\"--fleet {}\"\n", etcd.urls()))
        .unwrap();
    fs::create_dir("/etc/limiter/control").unwrap();
    fs::write("/etc/limiter/control/tls.key", "a key").unwrap();
    systemctl("start limiter-control");
    wait_until("the allocator leads", || {
        assert_eq!(systemctl("show limiter-control --value --property=NRestarts"), "0");
        run(Command::new("journalctl").arg("--unit=limiter-control")).contains("leading")
    });
    assert_eq!(fs::read("/run/credentials/limiter-control.service/tls.key").unwrap(), b"a key");
    systemctl("stop limiter-control");
    assert_eq!(systemctl("show limiter-control --value --property=Result"), "success");
}

#[test]
#[ignore = "needs `cargo xtask test --install --kernel VERSION`"]
fn stopping_detaches_and_nothing_else_leaves_a_gap() {
    assert!(in_guest(), "this installs the package, so it is only for a guest");
    let host = Instance::new();
    let device = &host.wire.host;
    install();
    assert_eq!([property("UnitFileState"), property("ActiveState")], ["disabled", "inactive"]);

    let anchor = Process::spawn(host.command("sleep").arg("1h")).unwrap();
    for unit in ["limiter", "limiter-control"] {
        join_namespace(unit, &anchor);
    }
    let arguments = format!("--interface host0 --policy {POLICY} --table-size 1024 --group daemon");
    fs::write("/etc/default/limiter", format!("ARGS=\"{arguments}\"\n")).unwrap();
    fs::write(POLICY, deny("nine", "port = 9")).unwrap();
    systemctl("enable --now limiter");
    assert_eq!(Hook::of(device), Hook::Native);

    let (sent, passed) = host.under_flood(Flood::of(&udp().port(9)), || {
        let changes = |what: &str, step: &dyn Fn(), new_daemon: bool| {
            let (program, daemon) = (program_id(device), property("MainPID"));
            step();
            wait_until(what, || {
                program_id(device) != program && property("ActiveState") == "active"
            });
            assert_eq!(property("MainPID") != daemon, new_daemon, "{what}");
        };
        changes("a reload", &|| drop(systemctl("reload limiter")), false);
        changes("a restart", &|| drop(systemctl("restart limiter")), true);
        changes("an upgrade", &install, true);
        changes("a crash", &|| drop(systemctl("kill --signal=KILL limiter")), true);

        let policy = fs::read(POLICY).unwrap();
        fs::write(POLICY, "not a policy").unwrap();
        assert!(!Command::new("systemctl").args(["reload", "limiter"]).status().unwrap().success());
        assert_eq!(property("ActiveState"), "active");
        fs::write(POLICY, policy).unwrap();
    });
    assert_eq!(passed, 0, "of {sent}");
    println!("none of {sent} packets passed");

    systemctl("stop limiter");
    assert_eq!((Hook::of(device), &*property("Result")), (Hook::Empty, "success"));
    assert_allocator_becomes_leader(&host);
    systemctl("start limiter");
    run(Command::new("dpkg").args(["--no-triggers", "--purge", "limiter"]));
    assert_eq!(Hook::of(device), Hook::Empty);
    assert!(fs::exists(POLICY).unwrap() && !fs::exists("/var/lib/limiter").unwrap());
}
