//! Tests `doctor` on real bonds and VLANs, which not every machine's own kernel has.

use limiter_tests::daemon::Instance;
use nix::sys::signal::Signal;

const POLICY: &str = "version = 1";

#[test]
#[ignore = "needs the guest of `cargo xtask test --kernel`"]
fn doctor_predicts_whether_a_bond_takes_the_program() {
    let host = Instance::new();
    host.add_wire();
    host.write("policy.toml", POLICY);
    let ip = |arguments: &str| host.wire.host.namespace.ip(arguments).unwrap();
    ip("link add bond0 type bond mode balance-xor xmit_hash_policy vlan+srcmac");
    for port in ["host0", "host1"] {
        ip(&format!("link set {port} down"));
        ip(&format!("link set {port} master bond0"));
    }
    ip("link set bond0 up");
    ip("link add link bond0 name bond0.7 type vlan id 7");
    let run = || host.spawn("run --interface bond0 --policy policy.toml --table-size 1024");
    let diagnose = |arguments: &str, expected: &str| {
        let diagnosis = host.limiter(&format!("doctor {arguments}"));
        assert!(diagnosis.stdout.contains(expected), "{}", diagnosis.stdout);
        diagnosis.status.success()
    };

    const REMEDY: &str = "link set dev bond0 type bond xmit_hash_policy layer2+3";
    assert!(!diagnose("", REMEDY));
    run().wait().failure();
    ip(REMEDY);
    assert!(diagnose("", "ethtool -K host1 rxvlan off"));
    assert!(!diagnose("--interface host0", "--interface bond0"));
    assert!(!diagnose("--interface bond0.7", "--interface bond0"));

    let daemon = run();
    daemon.await_log("enforcing");
    assert!(diagnose("", "limiter is on bond0"));
    daemon.stop(Signal::SIGINT).success();
}
