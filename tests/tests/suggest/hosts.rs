//! Finding the host, and its services.

use limiter_engine::capture::Direction;
use limiter_lab::packet::{ACK, RST, SYN, icmp, syn, tcp, udp};
use serde_json::json;

use crate::tape::{Flow, HOST, Tape, peer};

/// A server that is also scanned, downloads a file and asks a resolver.
fn busy() -> Tape {
    let mut tape = Tape::server(60.0, 1);
    for n in 0..300 {
        let (time, scanner, server) = (f64::from(n) / 5.0, peer(0, 900), peer(0, 901));
        for port in [23, 1000 + n] {
            tape.receive(time, Flow(scanner, 50000 + n, port), syn());
            tape.send(time + 0.001, Flow(scanner, 50000 + n, port), tcp().flags(RST | ACK));
        }
        tape.receive(time, Flow(scanner, 50000, 2000 + n), udp());
        tape.send(time, Flow(scanner, 0, 0), icmp(3));
        if n == 0 {
            tape.send(time, Flow(server, 8443, 5000), syn());
            tape.receive(time + 0.01, Flow(server, 8443, 5000), tcp().flags(SYN | ACK));
        }
        tape.receive(time + 0.02, Flow(server, 8443, 5000), tcp());
        tape.send(time + 0.03, Flow(server, 8443, 5000), tcp());
        tape.send(time, Flow(server, 53, 41000), udp());
        tape.receive(time + 0.01, Flow(server, 53, 41000), udp());
    }
    tape
}

#[test]
fn scans_and_the_hosts_own_connections_are_not_services() {
    let mut marked = busy();
    marked.marks_direction = true;
    for (tape, basis) in
        [(busy(), "inferred"), (busy().inbound(), "inferred"), (marked, "direction")]
    {
        let suggested = tape.suggest("");
        assert_eq!(suggested.services(), ["tcp/443", "udp/53"]);
        assert_eq!(suggested.json["host"]["basis"], basis);
    }
}

#[test]
fn a_udp_port_that_never_answers_is_a_service_unless_it_refuses() {
    let mut tape = Tape::server(10.0, 1);
    for time in (0..100).map(f64::from) {
        tape.receive(time, Flow(peer(0, 900), 40000, 514), udp());
        tape.receive(time + 0.5, Flow(peer(0, 901), 40000, 1900), udp());
        tape.send(time + 0.5, Flow(peer(0, 901), 0, 0), icmp(3));
    }
    assert_eq!(tape.suggest("").services(), ["tcp/443", "udp/53", "udp/514"]);
}

#[test]
fn both_addresses_of_a_dual_stack_host_are_inferred() {
    assert_eq!(busy().suggest("").json["host"]["addresses"], json!(HOST));
}

#[test]
fn two_likely_hosts_are_named_and_neither_is_picked() {
    let mut tape = Tape::default();
    for n in 0..100 {
        let packet = udp().from(peer(0, n)).to(["192.0.2.1", "192.0.2.2"][n as usize % 2]);
        tape.add(n.into(), Direction::Received, packet);
    }
    let refusal = tape.refusal("");
    assert!(refusal.contains("--host 192.0.2.1") && refusal.contains("--host 192.0.2.2"));
    assert_eq!(tape.suggest("--host 192.0.2.2").json["packets"], 50);
    assert_eq!(tape.suggest("--host 192.0.2.0/30").json["packets"], 100);
    assert!(tape.refusal("--host 192.0.2.9").contains("192.0.2.9 received no IP packet"));
}
