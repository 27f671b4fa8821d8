//! Tests the reserve: the part of a shared limit that is kept for known clients.

use limiter_lab::{
    Flood, dns,
    internet::ipv4_client,
    packet::{syn, tcp},
};
use limiter_tests::daemon::{PATIENCE, wait_until};

use crate::host::{BRIEFLY, Host, clients, for_three_seconds};

const RESERVE: &str = r#"
[[limit]]
name = "total"
protocol = "udp"
port = 53
per = "total"
rate = "100/day"
reserve = "30%"
"#;

#[test]
fn resolvers_seen_before_a_flood_are_answered_during_it() {
    let host = Host::enforcing(RESERVE);
    let nsd = host.nsd();
    let ask = |client, within| host.dig(&nsd, client).ask(within).unwrap();
    let (regulars, [passer_by, stranger]) = (clients(1), clients(2));
    assert!(ask(passer_by, PATIENCE));
    for_three_seconds(|| assert!(regulars.iter().all(|&client| ask(client, PATIENCE))));

    // Seven queries have been answered, out of the seventy that are open to all.
    assert_eq!(host.flood(&dns::query(), 5000), 5000 - 63);
    host.under_flood(Flood::of(&dns::query()).random_sources(1), || {
        for client in regulars.repeat(3) {
            assert!(ask(client, PATIENCE), "{client}");
        }
        assert!(!ask(passer_by, BRIEFLY) && !ask(stranger, BRIEFLY));
    });
}

#[test]
fn a_tcp_handshake_makes_a_client_known() {
    let host = Host::enforcing(RESERVE);
    let nsd = host.nsd();
    for client in clients(1) {
        assert!(host.dig(&nsd, client).over_tcp().ask(PATIENCE).unwrap());
    }
    assert_eq!(host.flood(&dns::query(), 5000), 5000 - 70);
    for client in clients(1) {
        assert!(host.dig(&nsd, client).ask(PATIENCE).unwrap(), "{client}");
    }
    assert!(!host.dig(&nsd, ipv4_client(2)).ask(BRIEFLY).unwrap());
}

#[test]
fn tls_clients_that_came_before_a_syn_flood_connect_during_it() {
    let policy = RESERVE.replace("udp", "tcp").replace("53", "443") + "only = 'new-connections'";
    let host = Host::enforcing(&policy);
    let nginx = host.nginx();
    let served = |client, within| host.curl(&nginx, client).get(within).unwrap().is_some();
    assert!(clients(1).into_iter().all(|client| served(client, PATIENCE)));
    // Anyone can forge both halves of a handshake, but not the sequence number that links them.
    let forged = ipv4_client(2);
    for packet in [syn(), tcp()] {
        assert_eq!(host.repeat(&packet.from(forged).port(443), 1), 0);
    }

    assert_eq!(host.flood(&syn().port(443), 5000), 5000 - 67);
    assert!(clients(1).into_iter().all(|client| served(client, PATIENCE)));
    assert!(!served(forged, BRIEFLY));
}

#[test]
fn nobody_becomes_known_during_an_overload() {
    let host = Host::enforcing(RESERVE);
    let nsd = host.nsd();
    assert_eq!(host.flood(&dns::query(), 100), 30);
    let newcomer = || host.dig(&nsd, ipv4_client(1));
    host.under_flood(Flood::of(&dns::query()).random_sources(1), || {
        for _ in 0..2 {
            // The second round shows that the overload lasts as long as the flood does.
            assert!(newcomer().over_tcp().ask(PATIENCE).unwrap());
            assert!(!newcomer().ask(3 * BRIEFLY).unwrap());
        }
    });
    wait_until("the overload is over, and a handshake counts again", || {
        for_three_seconds(|| assert!(newcomer().over_tcp().ask(PATIENCE).unwrap()));
        newcomer().ask(BRIEFLY).unwrap()
    });
}

#[test]
fn a_listed_client_is_known_at_once_and_still_meets_its_own_limit() {
    let (listed, other) = (ipv4_client(1), ipv4_client(2));
    let host = Host::enforcing(&format!(
        "{RESERVE}known = ['{listed}', '{other}']\n\
         [[limit]]\nname = 'client'\nprotocol = 'udp'\nper = 'source'\nrate = '5/day'"
    ));
    let nsd = host.nsd();
    assert_eq!(host.flood(&dns::query(), 5000), 5000 - 70);
    assert_eq!(host.repeat(&dns::query().from(listed), 100), 95);
    assert!(host.dig(&nsd, other).ask(PATIENCE).unwrap());
}
