//! `ban`, `unban` and `bans`.

use std::{
    fs::{self, File},
    time::Instant,
};

use limiter_lab::packet::udp;
use limiter_tests::{
    daemon::{Instance, KILL_SWITCH_PATIENCE, Outcome, binary, wait_until},
    memory,
    scene::rules::limit,
};
use nix::sys::signal::Signal::{SIGINT, SIGKILL};
use serde_json::{Value, json};

const OPEN: &str = "version = 1";

fn passing<const N: usize>(host: &Instance, sources: [&str; N]) -> [u64; N] {
    sources.map(|source| host.send(&udp().from(source), 1))
}

fn piped(host: &Instance, arguments: &[&str], input: impl AsRef<[u8]>) -> Outcome {
    host.write("input", input);
    let input = File::open(host.directory().join("input")).unwrap();
    host.spawn_command(host.command(binary()).args(arguments).stdin(input)).wait()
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
    let many: String = (0..100_000)
        .map(|n| format!("{}\n", std::net::Ipv4Addr::from(0x0a00_0000 + n * 3)))
        .collect();
    piped(&host, &["ban"], many).success();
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
    // Like a reboot, this leaves nothing but the state directory.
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
        // Then both it and the command have disabled the rule.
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
    let many = (0..50_000).map(|n| format!("{}\n", std::net::Ipv4Addr::from_bits(0x0b00_0000 + n)));
    piped(&host, &["ban"], many.collect::<String>()).success();
    host.limiter("unban 11.0.0.0/8").success();
    wait_until("it has shrunk", || kibibytes() < before + 8192);
}
