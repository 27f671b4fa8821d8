//! What a policy needs of its host.

use limiter_tests::{daemon::Instance, scene::rules::limit};

fn challenge(keys: &str) -> String {
    limit(
        "tls",
        &format!(
            "only = 'new-connections'; per = 'total'; rate = '5/s'; action = 'challenge'{keys}"
        ),
    )
}

#[test]
fn doctor_and_run_name_the_sysctl_that_a_challenge_needs() {
    const REMEDY: &str = "sysctl -w net.ipv4.tcp_syncookies=2";
    let host = Instance::new();
    assert!(host.limiter("doctor").success().contains(REMEDY));
    let daemon = host.enforce(&challenge("; port = 443"));
    let diagnosis = host.limiter("doctor --policy policy.toml");
    assert!(daemon.stderr().contains(REMEDY) && diagnosis.stdout.contains(REMEDY));
    assert_eq!(diagnosis.status.code(), Some(1));

    host.wire.host.namespace.sysctl("net.ipv4.tcp_syncookies", "2").unwrap();
    assert!(!host.limiter("doctor --policy policy.toml").success().contains(REMEDY));
}
