//! Tests that commands treat clients behind NAT64 as their IPv4 addresses.

use std::collections::BTreeSet;

use limiter_lab::{Flood, packet::udp};
use limiter_tests::daemon::{Instance, wait_for};

use crate::TEN_PER_SOURCE;

#[test]
fn top_names_clients_behind_nat64_by_their_ipv4_addresses() {
    let host = Instance::new();
    let _daemon = host.enforce(&format!("nat64 = '2001:db8:64::/96'\n{TEN_PER_SOURCE}"));
    let mut senders = ["64:ff9b::192.0.2.1", "2001:db8:64::198.51.100.1"]
        .map(|source| Flood::of(&udp().from(source)).open(&host.wire.peer).unwrap());
    let named = wait_for("top names two dropped sources", || {
        let mut top = host.spawn("top --json --count 1");
        wait_for("top ends", || {
            for sender in &mut senders {
                sender.send(20).unwrap();
            }
            (!top.is_alive()).then_some(())
        });
        let report = top.wait().json();
        let sources = report["heaviest"]["dropped"]["sources"]["top"].as_array().unwrap();
        let keys = sources.iter().map(|source| source["key"].as_str().unwrap().to_owned());
        (sources.len() == 2).then(|| BTreeSet::from_iter(keys))
    });
    assert_eq!(Vec::from_iter(named), ["192.0.2.1", "198.51.100.1"]);
}

#[test]
fn buckets_and_unban_take_the_address_that_a_servers_log_shows() {
    let (host, client) = (Instance::new(), "64:ff9b::c000:201");
    let _daemon = host.enforce(&format!("{TEN_PER_SOURCE}ban = '1h'"));
    host.send(&udp().from(client), 50);
    for command in ["bans", &format!("buckets --address {client}")] {
        assert!(host.limiter(command).success().contains("192.0.2.1"), "{command}");
    }
    host.limiter(&format!("unban {client}")).success();
    assert_eq!(host.limiter("bans --json").json()["bans"], serde_json::json!([]));
}
