//! Tests the SYN cookies that XDP sends for a `challenge` limit.

use std::{io::Read, net::SocketAddr};

use limiter_lab::{
    Flood,
    internet::{ipv4_client, ipv6_client},
    output_of,
    packet::{DESTINATION_OPTIONS, syn},
    web::Nginx,
};
use limiter_tests::daemon::{PATIENCE, wait_until};

use crate::host::{BRIEFLY, Host, bare, clients};

/// A limit that admits one SYN, and challenges all later ones.
pub const CHALLENGE: &str = r#"
[[limit]]
name = "total"
protocol = "tcp"
port = 443
only = "new-connections"
per = "total"
rate = "1/day"
action = "challenge"
"#;

/// Returns a host that is over the limit of [`CHALLENGE`], with `more` added to the policy.
pub fn challenging(more: &str) -> (Host, Nginx) {
    let host = Host::enforcing(&format!("{CHALLENGE}{more}"));
    let nginx = host.nginx();
    assert_eq!(host.flood(&syn().port(443), 1), 0);
    (host, nginx)
}

#[test]
fn a_tls_request_completes_through_a_challenge() {
    let (host, nginx) = challenging("");
    for client in clients(1) {
        let before = host.status().rule("total", "challenged");
        assert!(host.curl(&nginx, client).get(PATIENCE).unwrap().is_some(), "{client}");
        assert!(host.status().rule("total", "challenged") > before);
    }
    let status = host.status();
    assert_eq!(status.total("challenged"), status.total("dropped"));
}

#[test]
fn a_syn_that_reuses_a_time_wait_tuple_gets_through() {
    let host = Host::enforcing(CHALLENGE);
    let listener = host.listen(443);
    assert_eq!(host.flood(&syn().port(443), 10), 9);
    let sockets = |end: &limiter_lab::End, state: &str| {
        output_of(end.namespace.command("ss").args(["-Htn", "state", state])).unwrap()
    };
    for client in clients(1) {
        let from = SocketAddr::new(client, 20_000);
        // The server closes first, which leaves the TIME_WAIT socket on the host.
        let mut first = host.connect_from(from, 443);
        drop(listener.accept().unwrap());
        assert_eq!(first.read(&mut [0]).unwrap(), 0);
        drop(first);
        wait_until("only the host remembers the connection", || {
            sockets(host.near(), "time-wait").contains(&client.to_string())
                && sockets(host.far(), "all").trim().is_empty()
        });

        let challenged = host.status().total("challenged");
        let _second = host.connect_from(from, 443);
        assert_eq!(listener.accept().unwrap().1.port(), from.port());
        assert_eq!(host.status().total("challenged"), challenged);
    }
}

#[test]
fn without_a_challenge_the_same_limit_loses_the_client() {
    let host = Host::enforcing(&CHALLENGE.replace("challenge", "drop"));
    let nginx = host.nginx();
    assert_eq!(host.flood(&syn().port(443), 100), 99);
    assert_eq!(host.curl(&nginx, ipv4_client(1)).get(BRIEFLY).unwrap(), None);
    assert_eq!(host.status().total("challenged"), 0);
}

#[test]
fn new_clients_are_served_while_a_flood_goes_on() {
    let (host, nginx) = challenging("");
    let (sent, _) = host.under_flood(Flood::of(&syn().port(443)).random_sources(1), || {
        for client in (1..=5).flat_map(clients) {
            assert!(host.curl(&nginx, client).get(PATIENCE).unwrap().is_some(), "{client}");
        }
    });
    assert!(host.status().total("challenged") >= sent + 10);
    assert_eq!(host.near().namespace.counter("Tcp", "PassiveOpens").unwrap(), 10);
}

#[test]
fn a_spoofed_syn_makes_no_socket_and_never_reaches_tcp() {
    let undefended = bare();
    undefended.wire.host.namespace.sysctl("net.ipv4.tcp_syncookies", "1").unwrap();
    let _nginx = Nginx::start(&undefended.wire.host).unwrap();
    Flood::of(&syn().port(443)).random_sources(1).send(&undefended.wire.peer, 100).unwrap();
    assert!(undefended.wire.host.namespace.half_open_sockets().unwrap() > 0);

    let (host, _nginx) = challenging("");
    let segments = || host.near().namespace.counter("Tcp", "InSegs").unwrap();
    let before = segments();
    for client in clients(1) {
        assert_eq!(host.flood(&syn().from(client).port(443), 5000), 5000);
    }
    assert_eq!(host.status().total("challenged"), 10_000);
    assert_eq!((segments(), host.near().namespace.half_open_sockets().unwrap()), (before, 0));
}

#[test]
fn tcpdump_finds_every_answer_well_formed() {
    let (host, _nginx) = challenging("");
    let [v4, v6] = clients(1).map(|client| syn().from(client).port(443));
    let plain = [v4.clone(), v6.clone()];
    let with_data = plain.clone().map(|syn| syn.payload(b"odd").length(301));
    let syns = [plain, with_data].concat();
    let count = 25 * syns.len();

    let mut tcpdump = host.far().namespace.command("tcpdump");
    tcpdump.args(["-nvvS", "--immediate-mode", "-s", "400", "-i", &host.far().name]);
    let tcpdump = host.spawn_command(tcpdump.args(["-c", &count.to_string(), "src port 443"]));
    tcpdump.await_log("listening on");
    for syn in &syns {
        host.flood(syn, 25);
    }
    let answers = tcpdump.wait().success();
    for sign in ["Flags [S.]", "(correct)", ", ack 2,", "options [mss ", "], length 0"] {
        assert_eq!(answers.matches(sign).count(), count, "{sign} in:\n{answers}");
    }
    assert!(!answers.contains("bad cksum"), "{answers}");

    // SYNs with IP options or extension headers must not pass, whether or not they get a cookie.
    for syn in [v4.ipv4_options(&[1; 8]), v6.extension(DESTINATION_OPTIONS, &[])] {
        assert_eq!(host.flood(&syn, 25), 25);
    }
}

#[test]
fn answers_have_a_limit_of_their_own() {
    let (host, _nginx) = challenging("challenge-rate = '50/day'");
    let received = || host.far().namespace.counter("Ip", "InReceives").unwrap();
    let before = received();
    assert_eq!(host.flood(&syn().port(443), 5000), 5000);
    assert_eq!(host.status().total("challenged"), 50);
    wait_until("the answers have come", || received() >= before + 50);
    assert_eq!(received(), before + 50);
}

#[test]
fn one_network_gets_few_answers_and_takes_none_from_the_others() {
    let (host, nginx) = challenging("challenge-rate = '50/day'\nchallenge-prefix-rate = '20/day'");
    for (victim, length) in [(ipv4_client(1), 24), (ipv6_client(1), 48)] {
        let before = host.status().total("challenged");
        let flood = Flood::of(&syn().from(victim).port(443)).random_sources_in(victim, length, 1);
        assert_eq!(host.dropped_of(&flood, 2000), 2000);
        assert_eq!(host.status().total("challenged") - before, 20);
    }
    assert!(host.curl(&nginx, ipv4_client(2)).get(PATIENCE).unwrap().is_some());
}

#[test]
fn a_challenge_is_no_way_around_a_client_s_own_limit() {
    let (host, nginx) = challenging(
        r#"
        [[limit]]
        name = "client"
        protocol = "tcp"
        only = "new-connections"
        per = "source"
        rate = "3/day"
        "#,
    );
    let greedy = host.curl(&nginx, ipv4_client(1));
    for _ in 0..3 {
        assert!(greedy.get(PATIENCE).unwrap().is_some());
    }
    assert_eq!(greedy.get(BRIEFLY).unwrap(), None);
    assert_eq!(host.status().total("challenged"), 3);
    assert!(host.curl(&nginx, ipv4_client(2)).get(PATIENCE).unwrap().is_some());
}

#[test]
fn a_port_where_nothing_listens_is_not_answered_for() {
    let host = Host::enforcing(CHALLENGE);
    assert_eq!(host.flood(&syn().port(443), 100), 99);
    assert_eq!(host.status().total("challenged"), 0);
}
