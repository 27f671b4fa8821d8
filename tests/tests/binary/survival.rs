//! Kills, upgrades, lost interfaces and full disks.

use std::{fs, path::PathBuf};

use limiter_lab::{Flood, packet::udp};
use limiter_tests::{
    daemon::{Hook, Instance, Running, binary, wait_until},
    killer::kill_at_step,
    scene::rules::{deny, limit},
    scraper::{METRICS, Scraper},
};
use nix::{
    mount::{MntFlags, MsFlags, mount, umount2},
    sys::signal::Signal::{SIGHUP, SIGINT, SIGKILL, SIGTERM},
};

use crate::TEN_PER_SOURCE;

const SMALL: &str = "--table-size 1024";

/// Returns a policy that keeps the rule "ten" at another rate and position, and adds a new limit.
fn variant(step: u32) -> String {
    let ten = limit(
        "ten",
        &format!("protocol = 'udp'; per = 'source'; rate = '{}/day'; burst = 10", 1 + step % 2),
    );
    deny(&format!("deny-{step}"), "port = 1")
        + &limit(&format!("limit-{step}"), "port = 2; per = 'total'; rate = '1/s'")
        + &ten
}

/// Spawns a daemon that starts only once the file `go` is there.
fn held_daemon(host: &Instance, policy: &str) -> Running {
    let _ = fs::remove_file(host.directory().join("go"));
    host.write("policy.toml", policy);
    let mut shell = host.command("sh");
    shell.args(["-c", "until [ -e go ]; do :; done; exec \"$@\"", "sh"]).arg(binary());
    host.spawn_command(
        shell.args(format!("run --policy policy.toml --interface host0 {SMALL}").split(' ')),
    )
}

/// Kills a starting daemon at `step`. Returns false if the start took fewer steps.
fn kill_start(host: &Instance, policy: &str, step: u32) -> bool {
    let (daemon, go) = (held_daemon(host, policy), host.directory().join("go"));
    let killed = kill_at_step(
        daemon.id(),
        step,
        || fs::write(go, "").unwrap(),
        || daemon.stderr().contains("enforcing"),
    );
    drop(daemon);
    killed
}

/// Runs `kill` at every step in turn, under a flood from a source that has spent its burst.
fn assert_nothing_is_lost(kill: impl Fn(&Instance, u32) -> bool) {
    let host = Instance::new();
    let daemon = host.enforce_with(TEN_PER_SOURCE, SMALL);
    host.limiter("ban 192.0.2.1").success();
    assert_eq!(host.send(&udp(), 10), 10);
    daemon.stop(SIGTERM);

    let (sent, passed) = host.under_flood(Flood::of(&udp()), || {
        let survived = (1..500).find(|&step| {
            let killed = kill(&host, step);
            assert!(host.status().rule("ten", "matched") >= 10, "at step {step}");
            !killed
        });
        assert!(survived.unwrap() > 20, "too few steps were found");
    });
    assert_eq!([passed, host.status().rule("ten", "dropped")], [0, sent]);
    assert_eq!(
        [host.send(&udp().from("192.0.2.1"), 1), host.send(&udp().from("192.0.2.2"), 20)],
        [0, 10]
    );
    let pinned: Vec<_> = fs::read_dir(host.pin_dir().join("layout-2"))
        .unwrap()
        .map(|entry| entry.unwrap().file_name())
        .collect();
    assert_eq!(pinned.len(), 2, "one policy and the state should be left: {pinned:?}");
}

#[test]
fn promise_8_a_kill_at_any_step_of_a_takeover_loses_nothing() {
    assert_nothing_is_lost(|host, step| kill_start(host, &variant(step), step));
}

#[test]
fn promise_8_a_kill_at_any_step_of_a_reload_loses_nothing() {
    assert_nothing_is_lost(|host, step| {
        let daemon = host.enforce_with(TEN_PER_SOURCE, SMALL);
        host.write("policy.toml", variant(step));
        let hang_up = || {
            nix::sys::signal::kill(nix::unistd::Pid::from_raw(daemon.id() as i32), SIGHUP).unwrap()
        };
        let killed =
            kill_at_step(daemon.id(), step, hang_up, || daemon.stderr().contains("by SIGHUP"));
        drop(daemon);
        killed
    });
}

#[test]
fn promise_8_a_kill_at_any_step_of_a_first_start_leaves_nothing_in_the_way() {
    let host = Instance::new();
    let survived = (1..500).find(|&step| {
        let killed = kill_start(&host, TEN_PER_SOURCE, step);
        let daemon = host.enforce_with(TEN_PER_SOURCE, SMALL);
        assert_eq!(host.send(&udp(), 20), 10, "at step {step}");
        daemon.stop(SIGINT).success();
        assert_eq!(host.pinned(), [""; 0], "at step {step}");
        !killed
    });
    assert!(survived.unwrap() > 20, "too few steps were found");
}

#[test]
fn promise_8_the_bound_holds_and_reports_work_through_a_kill_in_a_flood() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    let (sent, passed) = host.under_flood(Flood::of(&udp()), || {
        daemon.stop(SIGKILL);
        assert_eq!(host.status().0["daemon"], false);
        wait_until("drops shows the flood", || {
            host.limiter("drops --count 1 --interval 50ms --json").json()["dropped"] != 0
        });
        // A new binary takes over in just this way.
        host.enforce(TEN_PER_SOURCE).stop(SIGTERM).success();
    });
    assert_eq!([passed, host.status().rule("ten", "matched")], [10, sent]);
}

#[test]
fn pins_of_another_layout_are_refused_by_name_and_left_enforcing() {
    let host = Instance::new();
    host.enforce(TEN_PER_SOURCE).stop(SIGTERM).success();
    fs::rename(host.pin_dir().join("layout-2"), host.pin_dir().join("layout-99")).unwrap();
    for complaint in
        [host.spawn_daemon(TEN_PER_SOURCE, "").wait().failure(), host.limiter("status").failure()]
    {
        assert!(
            complaint.contains("layout-99") && complaint.contains("limiter detach"),
            "{complaint}"
        );
    }
    assert_eq!(host.send(&udp(), 100), 10);
    host.limiter("detach").success();
    assert_eq!(Hook::of(&host.wire.host), Hook::Empty);
}

#[test]
fn a_pinned_map_of_another_shape_is_never_misread() {
    let host = Instance::new();
    host.enforce(TEN_PER_SOURCE).stop(SIGTERM).success();
    let state = host.pin_dir().join("layout-2/state");
    fs::rename(state.join("bans"), state.join("sources")).unwrap();
    assert!(
        host.spawn_daemon(TEN_PER_SOURCE, "")
            .wait()
            .failure()
            .contains("not the map that this version")
    );
    assert_eq!(host.send(&udp(), 100), 10);
}

#[test]
fn stored_files_of_another_version_are_never_misread_or_lost() {
    let (host, stored) = (Instance::new(), "{\"version\": 2}");
    let state = host.directory().join("state");
    fs::create_dir(&state).unwrap();
    host.write("state/bans.json", stored);
    let complaint = host.spawn_daemon(TEN_PER_SOURCE, "").wait().failure();
    assert!(complaint.contains("bans.json") && complaint.contains("version 2"), "{complaint}");

    fs::rename(state.join("bans.json"), state.join("policies")).unwrap();
    assert!(host.enforce(TEN_PER_SOURCE).stderr().contains("version 2"));
    assert_eq!(fs::read_to_string(state.join("policies.unread")).unwrap(), stored);
}

#[test]
fn a_second_daemon_is_refused_whichever_part_of_the_state_it_shares() {
    let host = Instance::new();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    let other_pins = host.pin_dir().with_file_name("other");
    for own in [
        "--socket other --state-dir other-state".into(),
        format!("--socket other --pin-dir {}", other_pins.display()),
    ] {
        assert!(
            host.spawn_daemon(TEN_PER_SOURCE, &own)
                .wait()
                .failure()
                .contains("another daemon is using")
        );
    }
}

#[test]
fn an_interface_that_comes_back_is_guarded_again_with_its_buckets() {
    let host = Instance::new();
    let second = host.add_wire();
    let daemon = host.enforce_with(TEN_PER_SOURCE, "--interface host1");
    assert_eq!(host.send(&udp(), 100), 10);
    let ip = |arguments| host.wire.host.namespace.ip(arguments).unwrap();
    ip("link delete host1");
    daemon.await_log("host1 is not guarded");
    host.limiter("reload").success();
    assert!(host.limiter("status").success().contains("host1 (gone)"));

    let mut third = host.add_wire();
    ip("link set host2 down");
    ip("link set host2 name host1 up");
    third.host.name = second.host.name;
    daemon.await_log("host1 is back");
    assert_eq!(Hook::of(&third.host), Hook::Native);
    wait_until("packets arrive on it", || {
        assert_eq!(host.send_on(&third, &Flood::of(&udp()), 10), 0);
        host.status().rule("ten", "dropped") > 90
    });
}

#[test]
fn the_log_status_and_the_health_check_agree_on_a_renamed_interface() {
    let host = Instance::new();
    let daemon = host.enforce_with(TEN_PER_SOURCE, METRICS);
    let ip = |arguments| host.wire.host.namespace.ip(arguments).unwrap();
    let assert_agreed = |log: &str, status: &str, health| {
        daemon.await_log(log);
        wait_until(status, || host.limiter("status").success().contains(status));
        wait_until("the health check agrees", || Scraper::of(&host).get("/healthz").0 == health);
    };
    ip("link set host0 down");
    ip("link set host0 name lan0 up");
    assert_agreed("host0 was renamed to lan0 and is still guarded", "renamed to lan0", 200);
    host.limiter("reload").success();
    assert!(ip("link show lan0").contains("xdp") && !daemon.stderr().contains("not guarded"));

    // A bridge has no native XDP, so the interface that now has the name cannot be guarded.
    ip("link add host0 type bridge");
    assert_agreed("host0 is not guarded", "host0 (gone)", 503);
    ip("link delete host0");
    ip("link set lan0 down");
    ip("link set lan0 name host0 up");
    assert_agreed("host0 is back", "host0 (native XDP)", 200);
}

/// A small file system, unmounted on drop.
struct Disk(PathBuf);

impl Drop for Disk {
    fn drop(&mut self) {
        let _ = umount2(&self.0, MntFlags::MNT_DETACH);
    }
}

#[test]
fn a_full_disk_loses_nothing_stored_and_stops_no_change() {
    let host = Instance::new();
    let disk = Disk(host.directory().join("state"));
    fs::create_dir(&disk.0).unwrap();
    mount(Some("tmpfs"), &disk.0, Some("tmpfs"), MsFlags::empty(), Some("size=64k")).unwrap();
    let daemon = host.enforce(TEN_PER_SOURCE);
    host.limiter("ban 192.0.2.1").success();
    fs::write(disk.0.join("filler"), vec![0; 1 << 20]).unwrap_err();
    let stored = || ["bans.json", "policies"].map(|file| fs::read(disk.0.join(file)).unwrap());
    let before = stored();
    let passing = || ["192.0.2.1", "192.0.2.2"].map(|source| host.send(&udp().from(source), 1));

    assert!(host.limiter("ban 192.0.2.2").stderr.contains("will not outlast a reboot"));
    host.reload(&variant(1), "").success();
    host.limiter("reload --previous").success();
    daemon.stop(SIGKILL);
    let daemon = host.enforce(TEN_PER_SOURCE);
    assert_eq!((passing(), host.send(&udp(), 100)), ([0, 0], 10));
    assert_eq!(stored(), before);

    // Once there is room, what could not be stored is.
    fs::remove_file(disk.0.join("filler")).unwrap();
    wait_until("the bans are stored", || stored()[0] != before[0]);
    daemon.stop(SIGINT).success();
    let _daemon = host.enforce(TEN_PER_SOURCE);
    assert_eq!(passing(), [0, 0]);
}
