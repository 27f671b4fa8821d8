//! Tests the commands `ban`, `unban` and `bans`.

use std::{
    fs::{self, File},
    io::Write,
    net::Ipv4Addr,
    os::unix::fs::MetadataExt,
    time::Instant,
};

use limiter_lab::{Flood, packet::udp};
use limiter_tests::{
    daemon::{Instance, KILL_SWITCH_PATIENCE, Outcome, binary, wait_until},
    memory,
    scene::rules::limit,
};
use nix::sys::signal::Signal::{SIGINT, SIGKILL, SIGTERM};
use serde_json::{Value, json};

use crate::upgrade::enforce_released;

const OPEN: &str = "version = 1";

fn passing<const N: usize>(host: &Instance, sources: [&str; N]) -> [u64; N] {
    sources.map(|source| host.send(&udp().from(source), 1))
}

fn piped(host: &Instance, arguments: &[&str], input: impl AsRef<[u8]>) -> Outcome {
    host.write("input", input);
    let input = File::open(host.directory().join("input")).unwrap();
    host.spawn_command(host.command(binary()).args(arguments).stdin(input)).wait()
}

/// Returns `count` addresses from 10.0.0.0 on, three apart, one on each line.
fn many(count: u32) -> String {
    (0..count).map(|n| format!("{}\n", Ipv4Addr::from_bits(0x0a00_0000 + n * 3))).collect()
}

/// Returns each running ban as its prefix and its owner.
fn owned_bans(host: &Instance) -> Vec<String> {
    let list = host.limiter("bans --json").json();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let mut bans = Vec::new();
    for ban in list["bans"].as_array().unwrap() {
        let owners = ban["owners"].as_array().unwrap().iter();
        bans.extend(owners.map(|it| format!("{} {}", text(&ban["prefix"]), text(&it["owner"]))));
    }
    bans
}

#[test]
fn a_ban_is_made_listed_and_lifted() {
    let host = Instance::new();
    let _daemon = host.enforce(OPEN);
    assert_eq!(
        host.limiter("ban 192.0.2.0/24 192.0.2.7 --for 10m --reason scanning").success(),
        "Banned 192.0.2.0/24, 192.0.2.7 for 10m\n"
    );
    assert_eq!(passing(&host, ["192.0.2.7", "192.0.2.8", "192.0.3.1"]), [0, 0, 1]);
    let ban = &host.limiter("bans --json").json()["bans"][0];
    assert_eq!([&ban["prefix"], &ban["reason"]], ["192.0.2.0/24", "scanning"]);
    assert!((500.0..=600.0).contains(&ban["seconds_left"].as_f64().unwrap()));

    assert!(
        host.limiter("unban 192.0.2.7")
            .stderr
            .contains("the wider ban on 192.0.2.0/24 still holds")
    );
    host.limiter("unban 192.0.0.0/16").success();
    assert_eq!(passing(&host, ["192.0.2.7", "192.0.2.8"]), [1, 1]);
    assert_eq!(host.status().total("banned"), 2);
}

#[test]
fn an_address_stays_banned_while_any_owners_ban_runs() {
    let host = Instance::new();
    let _daemon = host.enforce(OPEN);
    host.limiter("ban 192.0.2.1 --for ever --reason abuse").success();
    host.limiter("ban 192.0.2.1 192.0.2.2 --for 1m --owner ssh").success();
    host.limiter("ban 192.0.2.2 --for 1h --owner mail").success();
    let all = ["192.0.2.1 operator", "192.0.2.1 ssh", "192.0.2.2 mail", "192.0.2.2 ssh"];
    assert_eq!(owned_bans(&host), all);
    let longest = &host.limiter("bans --json").json()["bans"][0];
    assert!(longest["seconds_left"].is_null() && longest["reason"] == "abuse", "{longest}");
    let table = host.limiter("bans").success();
    assert!(["OWNER", "operator", "ssh", "mail"].iter().all(|it| table.contains(it)), "{table}");

    let lifted = host.limiter("unban 192.0.2.0/24 --owner ssh");
    assert!(
        lifted.stderr.contains("the owner \"mail\" still has a ban on 192.0.2.2"),
        "{lifted:?}"
    );
    assert_eq!(lifted.success(), "Unbanned 192.0.2.1, 192.0.2.2\n");
    assert_eq!(host.limiter("unban 192.0.2.1 --owner mail").success(), "There was no such ban\n");
    assert_eq!(passing(&host, ["192.0.2.1", "192.0.2.2"]), [0, 0]);

    // A bare `ban` replaces the operator's own ban, and a bare `unban` lifts every owner's.
    let shortened = host.limiter("ban 192.0.2.1 192.0.2.2 --for 1ms");
    assert!(shortened.stderr.contains("\"mail\" still has a longer ban on 192.0.2.2"));
    wait_until("the short bans end", || passing(&host, ["192.0.2.1", "192.0.2.2"]) == [1, 0]);
    host.limiter("unban 192.0.2.2").success();
    assert_eq!(passing(&host, ["192.0.2.2"]), [1]);
    let audit = fs::read_to_string(host.directory().join("state/audit.jsonl")).unwrap();
    assert!(audit.contains("(owner mail)"), "{audit}");
}

#[test]
fn an_owner_that_is_reserved_or_beside_a_fleet_is_refused() {
    let host = Instance::new();
    let _daemon = host.enforce(OPEN);
    for owner in ["fleet", "rule:api"] {
        let complaint = host.limiter(&format!("ban 192.0.2.1 --owner {owner}")).failure();
        assert!(complaint.contains("is reserved"), "{complaint}");
    }
    for command in ["ban", "unban"] {
        let refused =
            host.limiter(&format!("{command} 192.0.2.1 --owner a --fleet http://[::1]:1"));
        assert!(refused.stderr.contains("cannot be used with"), "{refused:?}");
    }
    assert!(host.limiter("ban 192.0.2.1 --owner=").stderr.contains("1 to 100 characters"));
    assert_eq!(passing(&host, ["192.0.2.1"]), [1]);
}

#[test]
fn owners_outlast_a_reload_a_kill_and_a_reboot() {
    let host = Instance::new();
    let daemon = host.enforce(OPEN);
    host.limiter("ban 192.0.2.1 --for ever").success();
    host.limiter("ban 192.0.2.1 --for 1h --owner ssh").success();
    host.limiter("reload").success();
    daemon.stop(SIGKILL);
    host.limiter("ban 192.0.2.1 --for 10m --owner mail").success();
    let all = ["192.0.2.1 operator", "192.0.2.1 ssh", "192.0.2.1 mail"];
    let daemon = host.enforce(OPEN);
    assert_eq!(owned_bans(&host), all);
    daemon.stop(SIGINT).success();

    let _daemon = host.enforce(OPEN);
    assert_eq!(owned_bans(&host), all);
    assert_eq!(passing(&host, ["192.0.2.1"]), [0]);
}

#[test]
fn the_released_daemon_takes_bare_bans_and_refuses_owners_and_its_bans_are_adopted() {
    // SIGTERM leaves the pins for the next daemon, and SIGINT leaves only the state directory.
    for signal in [SIGTERM, SIGINT] {
        let host = Instance::new();
        let released = enforce_released(&host, OPEN);
        host.limiter("ban 192.0.2.1 192.0.2.2 --for ever --reason abuse").success();
        host.limiter("ban 2001:db8::/32").success();
        host.limiter("unban 192.0.2.2").success();
        for command in ["ban 192.0.2.1 --for 1ms --owner ssh", "unban 192.0.2.1 --owner ssh"] {
            assert!(host.limiter(command).failure().contains("restart it"), "{command}");
        }
        assert_eq!(host.limiter("bans --json").json()["bans"][0]["reason"], "abuse");
        released.stop(signal).success();
        if signal == SIGTERM {
            fs::remove_file(host.directory().join("state/bans.json")).unwrap();
        }

        let daemon = host.enforce(OPEN);
        assert_eq!(owned_bans(&host), ["192.0.2.1 operator", "2001:db8::/32 operator"]);
        assert_eq!(passing(&host, ["192.0.2.1", "192.0.2.2"]), [0, 1]);

        // After a downgrade, the released daemon restores the longest ban on each prefix.
        host.limiter("ban 192.0.2.1 --for 1m --owner ssh").success();
        daemon.stop(SIGINT).success();
        let _released = enforce_released(&host, OPEN);
        let ban = &host.limiter("bans --json").json()["bans"][0];
        assert!(ban["seconds_left"].is_null() && ban["reason"] == "abuse", "{ban}");
    }
}

#[test]
fn a_ban_names_each_allow_that_wins_over_it() {
    let host = Instance::new();
    let _daemon = host.enforce(
        "[[allow]]\nname = 'office'\nfrom = '192.0.2.0/28'\n\
         [[allow]]\nname = 'dns'\nfrom = '198.51.100.0/24'\nprotocol = 'udp'\nport = 53",
    );
    let warnings = |prefix: &str| host.limiter(&format!("ban {prefix}")).stderr;
    assert_eq!(
        warnings("192.0.2.1"),
        "warning: the allow \"office\" wins over the ban on 192.0.2.1: \
         it still lets in traffic from 192.0.2.0/28\n"
    );
    assert!(
        warnings("192.0.2.0/24").contains("\"office\" wins over the ban on part of 192.0.2.0/24")
    );
    let dns = warnings("198.51.100.7");
    assert!(dns.contains("the allow \"dns\" wins") && dns.contains("port 53"), "{dns}");
    assert_eq!(warnings("192.0.2.16"), "");
    assert_eq!(passing(&host, ["192.0.2.1", "192.0.2.16"]), [1, 0]);
}

#[test]
fn changes_made_while_the_daemon_starts_wait_for_it() {
    let host = Instance::new();
    // The first daemon starts with nothing pinned, and the second on the pins of the first.
    for (start, network) in ["192.0.2", "198.51.100"].into_iter().enumerate() {
        let bans = (1..=40).map(|number| format!("ban {network}.{number}"));
        let mut commands = bans.chain(["reload", "enable", "unban 203.0.113.1"].map(String::from));
        let early = commands.by_ref().take(20 * start);
        let mut running = Vec::from_iter(early.map(|it| host.spawn(&it)));
        let daemon = host.spawn_daemon(OPEN, "");
        running.extend(commands.map(|it| host.spawn(&it)));
        running.into_iter().for_each(|command| drop(command.wait().success()));
        assert_eq!(owned_bans(&host).len(), 40 * (start + 1));
        daemon.stop(SIGKILL);
    }
}

#[test]
fn a_change_waits_for_a_socket_that_appears_after_the_pins_are_claimed() {
    let host = Instance::new();
    let _daemon = host.enforce(OPEN);
    let hidden = host.directory().join("hidden");
    fs::rename(host.socket(), &hidden).unwrap();
    let mut ban = host.spawn("ban 192.0.2.1");
    // The kill switch gives up on the socket after a second, by when the ban has found none either.
    host.limiter("disable").success();
    assert!(ban.is_alive() && host.status().0["disabled"] == true);
    fs::rename(&hidden, host.socket()).unwrap();
    ban.wait().success();
    assert_eq!(owned_bans(&host), ["192.0.2.1 operator"]);
}

#[test]
fn a_few_changes_to_many_bans_are_journaled_and_a_torn_record_loses_no_other() {
    let host = Instance::new();
    let daemon = host.enforce(OPEN);
    piped(&host, &["ban"], many(20_000)).success();
    let (snapshot, journal) = ("state/bans.json", "state/bans.jsonl");
    let metadata = |file| fs::metadata(host.directory().join(file)).unwrap();
    let before = metadata(snapshot).ino();
    host.limiter("ban 10.0.0.1 192.0.2.1 2001:db8::/32").success();
    host.limiter("reload").success();
    host.limiter("ban 10.0.1.0/24 10.0.0.6 --owner ssh").success();
    let mut file = File::options().append(true).open(host.directory().join(journal)).unwrap();
    file.write_all(b"\n{\"owner\":\"operator\",\"prefixes\":[\"10.0.0.").unwrap();
    host.limiter("unban 10.0.0.3 10.0.0.6 --owner operator").success();
    host.limiter("ban 10.0.0.2").success();
    assert!(metadata(snapshot).ino() == before && metadata(journal).len() < 1000);
    let sources = ["10.0.0.1", "192.0.2.1", "10.0.1.1", "10.0.0.6", "10.0.0.9", "10.0.0.3"];
    assert_eq!((passing(&host, sources), passing(&host, ["10.0.0.2"])), ([0, 0, 0, 0, 0, 1], [0]));

    daemon.stop(SIGINT).success();
    file.set_len(metadata(journal).len() - 10).unwrap();
    let daemon = host.enforce(OPEN);
    daemon.await_log("line 6 of bans.jsonl is damaged");
    assert_eq!((passing(&host, sources), passing(&host, ["10.0.0.2"])), ([0, 0, 0, 0, 0, 1], [1]));
    assert_eq!(owned_bans(&host).len(), 20_003);
}

#[test]
fn a_journal_is_folded_into_the_snapshot_and_a_stale_one_is_ignored() {
    let host = Instance::new();
    let daemon = host.enforce(OPEN);
    let read_journal = || fs::read_to_string(host.directory().join("state/bans.jsonl"));
    piped(&host, &["ban"], many(1500)).success();
    host.limiter("ban 192.0.2.1").success();
    let stale = read_journal().unwrap();
    assert!(stale.contains("192.0.2.1"));
    host.limiter("unban 192.0.2.1").success();
    for _ in 0..3 {
        piped(&host, &["ban"], many(1500)).success();
    }
    assert!(!read_journal().unwrap().contains("192.0.2.1"));

    // A crash just after the snapshot was replaced would leave the earlier journal beside it.
    daemon.stop(SIGINT).success();
    host.write("state/bans.jsonl", stale);
    let _daemon = host.enforce(OPEN);
    assert_eq!(passing(&host, ["10.0.0.3", "192.0.2.1"]), [0, 1]);
}

#[test]
fn no_packet_from_a_banned_source_passes_while_its_neighbours_bans_change() {
    let host = Instance::new();
    let _daemon = host.enforce(OPEN);
    piped(&host, &["ban"], many(2000)).success();
    let (sent, passed) = host.under_flood(Flood::of(&udp().from("10.0.0.30")), || {
        for neighbour in 25..36 {
            host.limiter(&format!("ban 10.0.0.{neighbour} --owner ssh")).success();
        }
        host.limiter("unban 10.0.0.0/24 --owner ssh").success();
    });
    assert!(sent > 0 && passed == 0, "{passed} of {sent} passed");
}

#[test]
fn standard_input_is_read_as_people_save_it_and_whole_or_not_at_all() {
    let host = Instance::new();
    let _daemon = host.enforce(OPEN);
    let complaint = piped(&host, &["ban"], "192.0.2.1\n192.0.2.300\n").failure();
    assert!(complaint.contains("standard input, line 2"), "{complaint}");
    for rest in [" 192.0.2.2", ",192.0.2.2", " - 192.0.2.9", " -192.0.2.9", " /24"] {
        let complaint = piped(&host, &["ban"], format!("192.0.2.1{rest}")).failure();
        assert!(complaint.contains("line 1: it holds more than one"), "{complaint}");
    }
    assert_eq!(passing(&host, ["192.0.2.1"]), [1]);

    piped(
        &host,
        &["ban", "-"],
        "\u{feff}# seen today\r\n192.0.2.1\t12\r\n\r\n  192.0.2.2 ; worst\r\n2001:db8::/48",
    )
    .success();
    assert_eq!(passing(&host, ["192.0.2.1", "192.0.2.2"]), [0, 0]);
    piped(&host, &["unban"], "192.0.2.1").success();
    assert_eq!(passing(&host, ["192.0.2.1", "192.0.2.2"]), [1, 0]);
}

#[test]
fn the_most_bans_work_and_one_more_is_refused() {
    let host = Instance::new();
    let _daemon = host.enforce(OPEN);
    piped(&host, &["ban"], many(100_000)).success();
    assert_eq!(passing(&host, ["10.0.0.3", "10.0.0.4"]), [0, 1]);
    assert!(host.limiter("ban 192.0.2.1").failure().contains("more than 100000 bans"));
}

#[test]
fn promise_8_bans_expire_with_the_daemon_dead() {
    let host = Instance::new();
    host.enforce(&limit("once", "port = 53; per = 'source'; rate = '1/s'; ban = '3s'"))
        .stop(SIGKILL);
    host.limiter("ban 192.0.2.1 --for 3s").success();
    let query = udp().from("192.0.2.2").port(53);
    assert_eq!(host.send(&query, 10), 1);
    wait_until("both bans end", || {
        passing(&host, ["192.0.2.1"]) == [1] && host.send(&query, 1) == 1
    });
    assert_eq!(host.limiter("bans --json").json(), json!({"bans": []}));
}

#[test]
fn manual_bans_outlast_a_reboot() {
    let host = Instance::new();
    let daemon = host.enforce(OPEN);
    host.limiter("ban 192.0.2.1 --for ever").success();
    host.limiter("ban 192.0.2.2 192.0.2.3 --for 1h").success();
    host.limiter("ban 192.0.2.4 --for 1ms").success();
    host.limiter("unban 192.0.2.3").success();
    // SIGINT detaches. Like a reboot, that leaves only the state directory.
    daemon.stop(SIGINT).success();

    let _daemon = host.enforce(OPEN);
    assert_eq!(passing(&host, ["192.0.2.1", "192.0.2.2", "192.0.2.3", "192.0.2.4"]), [0, 0, 1, 1]);
    let bans = &host.limiter("bans --json").json()["bans"];
    assert!(
        bans[0]["seconds_left"].is_null()
            && (3000.0..3600.0).contains(&bans[1]["seconds_left"].as_f64().unwrap())
    );
}

#[test]
fn a_rules_ban_is_logged_by_the_kernel_listed_and_lifted() {
    let host = Instance::new();
    let daemon =
        host.enforce(&limit("dns", "per = 'prefix'; rate = '100/s'; burst = 5; ban = '1h'"));
    host.send(&udp().from("192.0.2.1"), 1000);
    daemon.await_log("a rule has banned 192.0.2.1");
    let ban = &host.limiter("bans --json").json()["bans"][0];
    assert_eq!([&ban["prefix"], &ban["rule"]], ["192.0.2.0/24", "dns"]);
    assert_eq!(passing(&host, ["192.0.2.9"]), [0]);
    assert_eq!(host.limiter("unban 192.0.2.9 --json").json()["rule_bans"], 1);
    assert_eq!(passing(&host, ["192.0.2.9"]), [1]);
}

#[test]
fn every_change_is_audited_and_its_text_stays_text() {
    let host = Instance::new();
    let daemon = host.enforce(crate::TEN_PER_SOURCE);
    let reason = "red \u{1b}[31m\nforged line";
    let mut ban = host.command(binary());
    host.spawn_command(
        ban.args(["ban", "192.0.2.1", "--reason", reason]).env("SUDO_USER", "operator"),
    )
    .wait()
    .success();
    assert!(!host.limiter("bans").success().contains('\u{1b}'));
    for command in ["reload --dry-run", "reload --confirm-within 1h", "confirm"] {
        host.limiter(command).success();
    }
    let start = Instant::now();
    host.limiter("disable ten").success();
    let daemon_was_late = start.elapsed() >= KILL_SWITCH_PATIENCE;
    host.limiter("enable").success();
    daemon.stop(SIGKILL);
    for command in ["unban 192.0.2.1", "detach"] {
        host.limiter(command).success();
    }

    let log = fs::read_to_string(host.directory().join("state/audit.jsonl")).unwrap();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let mut changes: Vec<_> = lines.iter().map(|line| line["change"].as_str().unwrap()).collect();
    if daemon_was_late {
        // Both the daemon and the command have then disabled the rule.
        changes.dedup_by(|next, last| [*next, *last] == ["disabled"; 2]);
    }
    assert_eq!(
        changes,
        [
            "reloaded",
            "banned",
            "reloaded",
            "confirmed",
            "disabled",
            "enabled",
            "unbanned",
            "detached"
        ]
    );
    assert_eq!([&lines[1]["who"], &lines[1]["reason"]], ["operator (as root)", reason]);
    assert!(
        lines
            .iter()
            .all(|line| line["version"] == 1 && line["time"].as_str().unwrap().ends_with('Z'))
    );
}

#[test]
fn the_daemon_gives_back_the_memory_that_many_bans_took() {
    let host = Instance::new();
    let daemon = host.enforce(OPEN);
    let status = format!("/proc/{}/status", daemon.id());
    let kibibytes = || memory::field(&status, "RssAnon:").unwrap();
    let before = kibibytes();
    piped(&host, &["ban"], many(50_000)).success();
    host.limiter("unban 10.0.0.0/8").success();
    wait_until("it has shrunk", || kibibytes() < before + 8192);
}
