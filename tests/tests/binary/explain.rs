//! `limiter explain`, compared with what then happens to the real packet.

use std::collections::BTreeSet;

use limiter_lab::packet::{ACK, Packet, SYN, icmp, protocol, syn, tcp, udp};
use limiter_tests::daemon::{Instance, wait_until};
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::{DENY_ALL, TEN_PER_SOURCE};

const POLICY: &str = r#"
allow = [{ name = "office", from = "192.0.2.1" }]
deny = [
  { name = "reflected", protocol = "udp", source-port = 123, to = "198.18.0.1" },
  { name = "syn-ack", tcp-flags = "syn,ack" },
  { name = "jumbo", length = "1400-1514" },
  { name = "gre", protocol = "gre", mode = "shadow" },
]
limit = [
  { name = "client", only = "new-connections", per = "source", rate = "1/h", burst = 1, ban = "1h" },
  { name = "port", protocol = "tcp", per = "port", rate = "1/h", burst = 4 },
  { name = "quic", only = "quic-initial", per = "prefix", rate = "1B/s", burst = "3kB" },
  { name = "pieces", only = "fragments", per = "total", rate = "1/h", burst = 2 },
  { name = "ping", icmp-type = "echo-request", per = "source", rate = "1/h", burst = 1, mode = "shadow" },
]
"#;

/// Returns the explanation, after checking it against the kernel's counters.
#[track_caller]
fn explain_and_send(host: &Instance, flags: &str, packet: &Packet) -> Value {
    let said = host.limiter(&format!("explain --json {flags}")).json();
    let before = host.status();
    host.send(packet, 1);
    let after = host.status();
    let rose = |counter| after.total(counter) - before.total(counter);
    // The peer's own stack may get a packet in too, which meets no rule.
    let verdict = match ["packets", "dropped", "would_drop"].map(rose) {
        [(1..), 0, 0] => "pass",
        [(1..), 1, 0] => "drop",
        [(1..), 0, 1] => "would-drop",
        other => panic!("{other:?} after {flags}"),
    };
    assert_eq!(said["verdict"], verdict, "{said}");
    if let Some(rule) = said["rule"].as_str() {
        let counter = match verdict {
            "pass" => "matched",
            "would-drop" => "would_drop",
            _ if said["reason"] == "banned" => "banned",
            _ => "dropped",
        };
        assert_eq!(after.rule(rule, counter), before.rule(rule, counter) + 1, "{said}");
    }
    said
}

#[test]
fn the_verdict_is_what_then_happens_to_the_packet() {
    let host = Instance::new();
    let _daemon = host.enforce(POLICY);
    host.limiter("ban 192.0.2.0/30").success();
    let mut seen = BTreeSet::new();
    // The first is allowed and the second banned, so only the others can exceed a limit.
    for (from, rounds) in [("192.0.2.1", 1), ("192.0.2.2", 1), ("192.0.2.9", 3), ("2001:db8::1", 3)]
    {
        let echo = if from.contains(':') { 128 } else { 8 };
        let packets = [
            ("", syn().port(443)),
            ("--tcp-flags ack", tcp().port(443)),
            ("--tcp-flags syn,ack", tcp().flags(SYN | ACK)),
            ("--protocol udp --source-port 123", udp().source_port(123)),
            ("--protocol udp --length 1400", udp().length(1400)),
            ("--protocol gre", protocol(47)),
            ("--protocol icmp", icmp(echo)),
            ("--only quic-initial --length 1300", udp().payload(&[0xc0, 0, 0, 0, 1]).length(1300)),
            ("--only fragments --protocol udp", udp().fragment(800, false)),
        ];
        for (flags, packet) in packets {
            for _ in 0..rounds {
                let said = explain_and_send(
                    &host,
                    &format!("--from {from} {flags}"),
                    &packet.clone().from(from),
                );
                seen.insert(format!("{} {} {}", said["verdict"], said["reason"], said["rule"]));
            }
        }
    }
    let expected = [
        "drop banned client",
        "drop banned null",
        "drop denied jumbo",
        "drop denied reflected",
        "drop denied syn-ack",
        "drop limited client",
        "drop limited pieces",
        "drop limited port",
        "drop limited quic",
        "pass admitted null",
        "pass allowed office",
        "would-drop denied gre",
        "would-drop limited ping",
    ];
    assert_eq!(Vec::from_iter(seen.iter().map(|line| line.replace('"', ""))), expected);
}

#[test]
fn explaining_charges_nothing_and_honours_the_switches() {
    let host = Instance::new();
    let daemon = host.enforce(TEN_PER_SOURCE);
    let (flags, packet) = ("--from 192.0.2.7 --protocol udp", udp().from("192.0.2.7"));
    host.send(&packet, 4);
    for _ in 0..3 {
        let said = host.limiter(&format!("explain --json {flags}")).json();
        assert_eq!(said["rules"][0]["bucket"]["balance"], 6);
    }
    assert_eq!(host.send(&packet, 20), 6);
    let wait =
        explain_and_send(&host, flags, &packet)["rules"][0]["seconds_until_room"].as_f64().unwrap();
    assert!((3400.0..3600.0).contains(&wait), "{wait}");

    host.limiter("disable ten").success();
    assert_eq!(explain_and_send(&host, flags, &packet)["rules"][0]["state"], "disabled");
    host.limiter("enable").success();
    host.limiter("disable").success();
    assert_eq!(explain_and_send(&host, flags, &packet)["off"], "disabled");
    host.limiter("enable").success();

    host.write("policy.toml", DENY_ALL);
    host.limiter("reload --confirm-within 5s").success();
    daemon.stop(Signal::SIGKILL);
    wait_until("the time to confirm runs out", || host.send(&packet, 1) == 1);
    assert_eq!(explain_and_send(&host, flags, &packet)["off"], "unconfirmed");
}

#[test]
fn a_file_is_explained_with_full_buckets_and_the_defaults_shown() {
    let host = Instance::new();
    host.write("policy.toml", POLICY);
    assert_eq!(
        host.limiter("explain --policy policy.toml --from 192.0.2.9").success(),
        "Packet: tcp syn from 192.0.2.9 port 49152 to 0.0.0.0 port 443, 100 bytes\n\n\
         RULE    KIND   KEY               BALANCE  ROOM\n\
         port    limit  port 443   4 of 4 packets  now\n\
         client  limit  192.0.2.9  1 of 1 packets  now\n\n\
         Passes: every limit that it meets has room\n"
    );
    for (flags, complaint) in [
        ("--to ::1", "both be IPv4"),
        ("--protocol icmp --port 1", "icmp has no ports"),
        ("--protocol udp --tcp-flags syn", "--protocol means udp and --tcp-flags means tcp"),
        ("--only new-connections --tcp-flags ack", "syn without ack"),
        ("--icmp-type packet-too-big", "does not exist"),
        ("--protocol icmpv6", "other IP version"),
        ("--protocol tpc", "tpc"),
        ("--length 53", "54 bytes"),
    ] {
        let outcome =
            host.limiter(&format!("explain --policy policy.toml --from 192.0.2.9 {flags}"));
        assert_eq!(outcome.status.code(), Some(2), "{outcome:?}");
        assert!(outcome.stderr.contains(complaint), "{outcome:?}");
    }
}
