//! Tests how the host and its services are found.

use limiter_engine::capture::Direction;
use limiter_lab::packet::{ACK, RST, SYN, icmp, syn, tcp, udp};
use serde_json::json;

use crate::traffic::{Flow, HOST, Traffic, peer};

/// Returns the traffic of a server that is also scanned, downloads a file and asks a resolver.
fn busy() -> Traffic {
    let mut traffic = Traffic::server(60.0, 1);
    for n in 0..300 {
        let (time, scanner, server) = (f64::from(n) / 5.0, peer(0, 900), peer(0, 901));
        for port in [23, 1000 + n] {
            traffic.receive(time, Flow(scanner, 50000 + n, port), syn());
            traffic.send(time + 0.001, Flow(scanner, 50000 + n, port), tcp().flags(RST | ACK));
        }
        traffic.receive(time, Flow(scanner, 50000, 2000 + n), udp());
        traffic.send(time, Flow(scanner, 0, 0), icmp(3));
        if n == 0 {
            traffic.send(time, Flow(server, 8443, 5000), syn());
            traffic.receive(time + 0.01, Flow(server, 8443, 5000), tcp().flags(SYN | ACK));
        }
        traffic.receive(time + 0.02, Flow(server, 8443, 5000), tcp());
        traffic.send(time + 0.03, Flow(server, 8443, 5000), tcp());
        traffic.send(time, Flow(server, 53, 41000), udp());
        traffic.receive(time + 0.01, Flow(server, 53, 41000), udp());
    }
    traffic
}

#[test]
fn scans_and_the_hosts_own_connections_are_not_services() {
    let mut marked = busy();
    marked.marks_direction = true;
    for (traffic, basis) in
        [(busy(), "inferred"), (busy().inbound(), "inferred"), (marked, "direction")]
    {
        let suggested = traffic.suggest("");
        assert_eq!(suggested.services(), ["tcp/443", "udp/53"]);
        assert_eq!(suggested.json["host"]["basis"], basis);
    }
}

#[test]
fn a_udp_port_that_never_answers_is_a_service_unless_it_refuses() {
    let mut traffic = Traffic::server(10.0, 1);
    for time in (0..100).map(f64::from) {
        traffic.receive(time, Flow(peer(0, 900), 40000, 514), udp());
        traffic.receive(time + 0.5, Flow(peer(0, 901), 40000, 1900), udp());
        traffic.send(time + 0.5, Flow(peer(0, 901), 0, 0), icmp(3));
    }
    assert_eq!(traffic.suggest("").services(), ["tcp/443", "udp/53", "udp/514"]);
}

#[test]
fn both_addresses_of_a_dual_stack_host_are_inferred() {
    assert_eq!(busy().suggest("").json["host"]["addresses"], json!(HOST));
}

#[test]
fn two_likely_hosts_are_named_and_neither_is_picked() {
    let mut traffic = Traffic::default();
    for n in 0..100 {
        let packet = udp().from(peer(0, n)).to(["192.0.2.1", "192.0.2.2"][n as usize % 2]);
        traffic.add(n.into(), Direction::Received, packet);
    }
    let refusal = traffic.refusal("");
    assert!(refusal.contains("--host 192.0.2.1") && refusal.contains("--host 192.0.2.2"));
    assert_eq!(traffic.suggest("--host 192.0.2.2").json["packets"], 50);
    assert_eq!(traffic.suggest("--host 192.0.2.0/30").json["packets"], 100);
    assert!(traffic.refusal("--host 192.0.2.9").contains("192.0.2.9 received no IP packet"));
}
