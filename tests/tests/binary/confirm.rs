//! `--confirm-within`, `confirm` and rollback.

use limiter_lab::packet::udp;
use limiter_tests::daemon::{Hook, Instance, wait_until};
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM};

use crate::{DENY_ALL, TEN_PER_SOURCE};

#[test]
fn an_unconfirmed_reload_goes_back() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    assert!(host.reload(DENY_ALL, "--confirm-within 200ms").success().contains("limiter confirm"));
    daemon.await_log("by the daemon");
    assert_eq!(host.send(&udp(), 100), 10);
    assert!(host.limiter("confirm").failure().contains("nothing awaits confirmation"));
}

#[test]
fn a_state_directory_that_takes_no_write_fails_no_reload_and_loses_no_rollback() {
    let host = Instance::new();
    let daemon = host.enforce("version = 1");
    let state = host.directory().join("state");
    std::fs::remove_dir_all(&state).unwrap();
    host.write("state", "not a directory");
    for (policy, arguments) in [(TEN_PER_SOURCE, ""), (DENY_ALL, "--confirm-within 200ms")] {
        let outcome = host.reload(policy, arguments);
        assert!(outcome.status.success() && outcome.stderr.contains("cannot write"), "{outcome:?}");
    }
    daemon.await_log("by the daemon");
    assert_eq!(host.send(&udp(), 100), 10);
}

#[test]
fn a_confirmed_reload_stays_and_is_the_one_to_go_back_to() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    host.reload(DENY_ALL, "--confirm-within 1h").success();
    assert_eq!(host.send(&udp(), 1), 0);
    assert!(host.status().0["confirm_within"].as_f64().unwrap() > 3000.0);
    host.limiter("confirm").success();
    assert!(host.status().0["confirm_within"].is_null());

    host.reload("version = 1", "--confirm-within 200ms").success();
    daemon.await_log("by the daemon");
    assert_eq!(host.send(&udp(), 1), 0);
}

#[test]
fn an_unconfirmed_first_run_detaches() {
    let host = Instance::new();
    let complaint = host.spawn_daemon(DENY_ALL, "--confirm-within 200ms").wait().failure();
    assert!(complaint.contains("not confirmed in time"), "{complaint}");
    assert_eq!(Hook::of(&host.wire.host), Hook::Empty);
}

#[test]
fn promise_8_an_unconfirmed_policy_stops_dropping_with_the_daemon_dead() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    host.reload(DENY_ALL, "--confirm-within 5s").success();
    daemon.stop(SIGKILL);
    wait_until("packets pass again", || host.send(&udp(), 1) == 1);
    assert_eq!(host.send(&udp(), 100), 100);
    assert!(host.limiter("status").success().contains("not confirmed in time"));

    // A supervisor starts it again on the same bad file.
    host.enforce(DENY_ALL).await_log("by the daemon");
    assert_eq!(host.send(&udp(), 100), 10);
}

#[test]
fn reading_the_same_file_again_confirms_nothing() {
    let host = Instance::new();
    let mut daemon = host.enforce(TEN_PER_SOURCE);
    host.reload(DENY_ALL, "--confirm-within 1h").success();
    daemon.signal(SIGHUP);
    daemon.await_log("by SIGHUP");
    assert!(host.status().0["confirm_within"].is_number());
    host.limiter("reload --previous").success();
    assert!(host.status().0["confirm_within"].is_null());
    assert_eq!(host.send(&udp(), 100), 10);
}

#[test]
fn a_policy_that_ran_only_in_shadow_is_nothing_to_go_back_to() {
    let host = Instance::new();
    host.enforce_with(DENY_ALL, "--shadow").stop(SIGTERM).success();
    host.spawn_daemon(DENY_ALL, "--confirm-within 200ms").wait().failure();
    assert_eq!(host.send(&udp(), 100), 100);
}

#[test]
fn a_policy_that_was_detached_earlier_is_nothing_to_go_back_to() {
    let host = Instance::new();
    host.enforce(TEN_PER_SOURCE).stop(SIGINT).success();
    host.enforce_with(DENY_ALL, "--confirm-within 5s").stop(SIGKILL);
    host.spawn_daemon(DENY_ALL, "").wait().failure();
    assert_eq!(host.send(&udp(), 100), 100);
}

#[test]
fn a_refreshed_list_confirms_nothing() {
    let host = Instance::new();
    let mut daemon = host.enforce(TEN_PER_SOURCE);
    host.write("list", "192.0.2.1");
    host.reload("[[deny]]\nname = 'listed'\nfrom = { file = 'list' }", "--confirm-within 1h")
        .success();
    host.write("list", "192.0.2.2");
    daemon.signal(SIGHUP);
    daemon.await_log("by SIGHUP");
    assert!(host.status().0["confirm_within"].is_number());
}

#[test]
fn a_policy_whose_time_ran_out_comes_back_only_with_a_deadline_or_by_force() {
    let host = Instance::new();
    let mut daemon = host.enforce(TEN_PER_SOURCE);
    host.reload(DENY_ALL, "--confirm-within 200ms").success();
    daemon.await_log("by the daemon");
    daemon.signal(SIGHUP);
    daemon.await_log("the reload failed");
    assert!(host.limiter("reload").failure().contains("never confirmed"));
    assert!(host.limiter("reload --dry-run --json").success().contains("never confirmed"));
    assert_eq!(host.send(&udp(), 100), 10);

    host.limiter("reload --confirm-within 200ms").success();
    wait_until("it goes back again", || daemon.stderr().matches("by the daemon").count() == 2);
    host.limiter("reload --force").success();
    host.limiter("reload").success();
    assert_eq!(host.send(&udp().from("192.0.2.9"), 1), 0);
}

#[test]
fn a_list_whose_time_ran_out_is_refused_until_it_changes() {
    let host = Instance::new();
    host.write("list", "192.0.2.1");
    let daemon = host.enforce("[[deny]]\nname = 'listed'\nfrom = { file = 'list' }");
    host.write("list", "192.0.2.2");
    host.limiter("reload --confirm-within 200ms").success();
    daemon.await_log("by the daemon");
    assert!(host.limiter("reload").failure().contains("never confirmed"));
    host.write("list", "192.0.2.3");
    host.limiter("reload").success();
}

#[test]
fn reload_previous_does_not_confirm_the_policy_that_it_replaces() {
    let host = Instance::new();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    host.reload(DENY_ALL, "--confirm-within 1h").success();
    host.limiter("reload --previous").success();
    assert!(host.limiter("reload").failure().contains("never confirmed"));
    assert_eq!(host.send(&udp(), 100), 10);
}

#[test]
fn a_restart_on_a_policy_whose_time_ran_out_keeps_the_confirmed_one() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    host.reload(DENY_ALL, "--confirm-within 200ms").success();
    daemon.await_log("by the daemon");
    daemon.stop(SIGTERM).success();
    let daemon = host.enforce(DENY_ALL);
    assert!(daemon.stderr().contains("policy.toml was tried and never confirmed"));
    assert_eq!(host.send(&udp(), 100), 10);
    assert!(host.limiter("reload").failure().contains("never confirmed"));
}

#[test]
fn a_reboot_before_the_deadline_brings_back_the_confirmed_policy() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    host.reload(DENY_ALL, "--confirm-within 1h").success();
    daemon.stop(SIGKILL);
    host.limiter("detach").success();
    host.enforce_with(DENY_ALL, "--shadow").stop(SIGINT).success();
    let daemon = host.enforce(DENY_ALL);
    assert_eq!(host.send(&udp(), 100), 10);

    daemon.stop(SIGINT).success();
    host.enforce_with(DENY_ALL, "--force").stop(SIGINT).success();
    let _daemon = host.enforce(DENY_ALL);
    assert_eq!(host.send(&udp(), 1), 0);
}

#[test]
fn with_nothing_to_go_back_to_an_unconfirmed_policy_does_not_start() {
    let host = Instance::new();
    host.spawn_daemon(DENY_ALL, "--confirm-within 200ms").wait().failure();
    let complaint = host.spawn_daemon(DENY_ALL, "").wait().failure();
    assert!(complaint.contains("never confirmed; mend it"), "{complaint}");
    assert_eq!(Hook::of(&host.wire.host), Hook::Empty);
}

#[test]
fn a_confirmed_policy_outlasts_a_reboot() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    host.reload(DENY_ALL, "--confirm-within 1h").success();
    host.limiter("confirm").success();
    daemon.stop(SIGINT).success();
    let _daemon = host.enforce(DENY_ALL);
    assert_eq!(host.send(&udp(), 1), 0);
}
