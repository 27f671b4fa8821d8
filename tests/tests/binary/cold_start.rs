//! Starting on a policy that no longer loads, or on a damaged state directory.
//!
//! SIGINT stands in for a reboot here: it leaves nothing but the state directory.

use std::fs;

use limiter_lab::packet::udp;
use limiter_tests::{
    daemon::{Hook, Instance},
    requests::ENDPOINT,
    scene::rules::{deny, limit, request},
};
use nix::sys::signal::Signal::{SIGINT, SIGTERM};

use crate::{DENY_ALL, TEN_PER_SOURCE};

#[test]
fn an_emptied_list_starts_the_last_confirmed_policy_with_its_lists() {
    let (host, policy) = (Instance::new(), deny("listed", "from = { file = 'list' }"));
    let passing = || ["192.0.2.1", "192.0.2.2"].map(|source| host.send(&udp().from(source), 1));
    host.write("list", "192.0.2.1");
    host.enforce(&policy).stop(SIGINT).success();

    host.write("list", "");
    let daemon = host.enforce(&policy);
    assert_eq!(passing(), [0, 1]);
    host.limiter("reload").failure();
    assert!(host.limiter("status").success().contains("It is a stored copy"));
    host.write("list", "192.0.2.2");
    host.limiter("reload").success();
    assert_eq!((passing(), &host.status().0["stored_policy"]), ([1, 0], &false.into()));
    daemon.await_log("the last confirmed policy is in force");
}

#[test]
fn an_invalid_missing_or_refused_policy_starts_the_last_confirmed_one() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    host.limiter("ban 192.0.2.1").success();
    daemon.stop(SIGINT).success();
    let ip = |arguments| host.wire.host.namespace.ip(arguments).unwrap();
    ip("route add default via 198.51.100.1 dev host0 onlink");
    host.write("invalid", "[[limit]");
    host.write("refused", DENY_ALL);

    for (file, why) in
        [("invalid", "invalid:1"), ("missing", "cannot read"), ("refused", "cuts off the gateway")]
    {
        let daemon = host.spawn(&format!("run --interface host0 --policy {file}")).enforcing();
        assert!(daemon.stderr().contains(why), "{}", daemon.stderr());
        assert_eq!([host.send(&udp(), 20), host.send(&udp().from("192.0.2.1"), 1)], [10, 0]);
        daemon.stop(SIGINT).success();
    }
}

#[test]
fn a_policy_that_ran_only_in_shadow_is_not_enforced_in_place_of_a_broken_one() {
    let host = Instance::new();
    host.enforce_with(DENY_ALL, "--shadow").stop(SIGINT).success();
    assert!(host.spawn_daemon("[[limit]", "").wait().failure().contains("policy.toml:1"));
    assert_eq!(Hook::of(&host.wire.host), Hook::Empty);
}

#[test]
fn truncated_state_files_are_set_aside_with_a_warning_each() {
    let host = Instance::new();
    let state = host.directory().join("state");
    let policy = limit("plan", "protocol = 'udp'; per = 'source'; quota = '10/month'")
        + &request("api", "per = 'source'; rate = '3/day'");
    let assert_enforced = || {
        assert_eq!(host.send(&udp(), 20), 10);
        assert_eq!(host.connect(ENDPOINT).passes("192.0.2.1", "/", 5), 3);
    };
    let losses = [
        ("bans.json", "bans are not restored"),
        ("quotas.json", "every packet quota starts full"),
        ("requests.json", "every request quota and limit starts full"),
        ("policies", "no earlier policy"),
        ("unconfirmed.json", "no longer refused"),
    ];
    let mut daemon = host.serve(&policy, "--interface host0");

    // The second round must not overwrite what the first has set aside.
    for suffix in ["unread", "unread.2"] {
        assert_enforced();
        host.limiter("ban 192.0.2.9").success();
        host.reload(&format!("{policy}# edited"), "--confirm-within 1h").success();
        host.limiter("reload --previous").success();
        daemon.stop(SIGINT).success();
        let truncated = losses.map(|(file, _)| {
            let mut bytes = fs::read(state.join(file)).unwrap();
            bytes.truncate(bytes.len() / 2);
            fs::write(state.join(file), &bytes).unwrap();
            bytes
        });

        daemon = host.serve(&policy, "--interface host0");
        let log = daemon.stderr();
        for ((file, loss), bytes) in losses.into_iter().zip(truncated) {
            let aside = format!("{file}.{suffix}");
            assert!(log.lines().any(|it| it.contains(&aside) && it.contains(loss)), "{log}");
            assert_eq!(fs::read(state.join(aside)).unwrap(), bytes);
        }
    }
    assert_enforced();
}

#[test]
fn a_newer_file_that_a_restart_does_not_read_is_not_overwritten() {
    let (host, newer) = (Instance::new(), "{\"version\": 2}");
    let policy = limit("plan", "protocol = 'udp'; per = 'source'; quota = '10/month'");
    host.enforce(&policy).stop(SIGTERM).success();
    host.write("state/quotas.json", newer);
    let daemon = host.enforce(&policy);
    host.send(&udp(), 5);
    daemon.stop(SIGTERM).success();
    let aside = host.directory().join("state/quotas.json.unread");
    assert_eq!(fs::read_to_string(aside).unwrap(), newer);
}
