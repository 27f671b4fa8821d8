//! Tests `reject`, `mark` and `redirect`, as tshark and real clients see them on the wire.

use std::{
    io::ErrorKind,
    net::{SocketAddr, TcpStream, UdpSocket},
};

use limiter_lab::{
    End, Flood, internet,
    packet::{DESTINATION_OPTIONS, FIN, Packet, RST, SYN, icmp, protocol, syn, tcp, udp},
};
use limiter_tests::{
    daemon::{Instance, PATIENCE, Running, wait_until},
    scene::rules::{deny, limit},
};

use crate::host::{Host, bare};

const V4: &str = "100.64.0.1";
const V6: &str = "3fff::1";
const TO_PEER: &str = "ether dst 02:00:00:00:00:02";
const FROM_PEER: &str = "ether src 02:00:00:00:00:02 and not ether multicast";

struct Tshark(Running);

impl Tshark {
    /// Waits for `count` frames on `device`.
    fn on(host: &Instance, device: &End, filter: &str, count: usize, fields: &str) -> Self {
        let mut command = device.namespace.command("tshark");
        command.args(["-n", "-i", &device.name, "-f", filter, "-c", &count.to_string()]);
        for protocol in ["ip", "tcp", "udp"] {
            command.args(["-o", &format!("{protocol}.check_checksum:TRUE")]);
        }
        command.args(["-o", "tcp.relative_sequence_numbers:FALSE", "-T", "fields"]);
        command.args(["-o", "ip.defragment:FALSE", "-o", "ipv6.defragment:FALSE"]);
        command.args(fields.split_whitespace().flat_map(|field| ["-e", field]));
        let tshark = host.spawn_command(&mut command);
        tshark.await_log("Capture started");
        Self(tshark)
    }

    /// Sends each packet, and expects tshark to print the fields that are paired with it. Absent
    /// fields are left out, and a checksum's status is 1 if the checksum is correct.
    #[track_caller]
    fn expect(self, host: &Instance, cases: &[(Packet, &str)]) {
        for (packet, _) in cases {
            Flood::of(packet).send(&host.wire.peer, 1).unwrap();
        }
        let words = |line: &str| Vec::from_iter(line.split_whitespace()).join(" ");
        let seen = Vec::from_iter(self.0.wait().success().lines().map(words));
        let expected = cases.iter().map(|case| case.1).filter(|line| !line.is_empty());
        assert_eq!(seen, Vec::from_iter(expected));
    }
}

/// Returns a limit that admits one UDP packet.
fn one_packet(keys: &str) -> String {
    limit("excess", &format!("per = 'total'; rate = '1/day'; protocol = 'udp'; {keys}"))
}

#[test]
fn tshark_finds_every_reset_well_formed() {
    let host = Host::enforcing(&deny("closed", "protocol = 'tcp'; action = 'reject'"));
    let (v4, v6) = (syn().from(V4), syn().from(V6));
    // Each segment has the sequence number 1, and acknowledges 0.
    let cases = [
        (v4.clone().flags(RST), ""),
        (v4.clone(), "60 198.18.0.1 100.64.0.1 1 9 40000 0x0014 0 2 1"),
        (
            v4.clone().ipv4_options(&[1; 8]).length(1062),
            "60 198.18.0.1 100.64.0.1 1 9 40000 0x0014 0 1002 1",
        ),
        (v4.clone().flags(SYN | FIN).vlan(7), "60 7 198.18.0.1 100.64.0.1 1 9 40000 0x0014 0 3 1"),
        (tcp().from(V4).payload(b"data"), "60 198.18.0.1 100.64.0.1 1 9 40000 0x0004 0 0 1"),
        (v6.clone().payload(b"odd"), "74 2001:2::1 3fff::1 9 40000 0x0014 0 5 1"),
        (
            v6.extension(DESTINATION_OPTIONS, &[]).vlan(7).vlan(8),
            "82 7 8 2001:2::1 3fff::1 9 40000 0x0014 0 2 1",
        ),
    ];
    let fields = "frame.len ieee8021ad.id vlan.id ip.src ip.dst ip.checksum.status ipv6.src ipv6.dst \
        tcp.srcport tcp.dstport tcp.flags tcp.seq tcp.ack_raw tcp.checksum.status _ws.malformed";
    Tshark::on(&host, host.far(), TO_PEER, 6, fields).expect(&host, &cases);
    assert_eq!(host.status().rule("closed", "rejected"), 6);
}

#[test]
fn tshark_finds_every_icmp_error_well_formed_and_short() {
    let host =
        Host::enforcing(&deny("closed", "from = ['100.64.0.1', '3fff::1']; action = 'reject'"));
    let (v4, v6) = (udp().from(V4), udp().from(V6));
    let cases = [
        (icmp(3).from(V4), ""),
        (icmp(1).from(V6), ""),
        (v4.clone().to("255.255.255.255"), ""),
        (v4.clone(), "70 100.64.0.1,198.18.0.1 1,1 3 13 1 40000"),
        (v4.clone().length(1400).vlan(7), "74 7 100.64.0.1,198.18.0.1 1,1 3 13 1 40000"),
        (v4.ipv4_options(&[1; 40]), "110 100.64.0.1,198.18.0.1 1,1 3 13 1 40000"),
        (protocol(253).from(V4).length(99), "70 100.64.0.1,198.18.0.1 1,1 3 13 1"),
        (v6.clone().length(1400), "110 3fff::1,2001:2::1 1 1 1 40000"),
        (v6.extension(DESTINATION_OPTIONS, &[]).vlan(7), "122 7 3fff::1,2001:2::1 1 1 1 40000"),
    ];
    let fields = "frame.len vlan.id ip.dst ip.checksum.status icmp.type icmp.code icmp.checksum.status \
        ipv6.dst icmpv6.type icmpv6.code icmpv6.checksum.status udp.srcport";
    Tshark::on(&host, host.far(), TO_PEER, 6, fields).expect(&host, &cases);
}

#[test]
fn real_clients_are_told_at_once_in_both_xdp_modes() {
    for mode in ["native", "generic"] {
        let host = bare();
        let policy = deny("closed", "port = 7; action = 'reject'");
        let _daemon = host.enforce_with(&policy, &format!("--xdp-mode {mode}"));
        let (near, far) = (&host.wire.host, &host.wire.peer.namespace);
        let ends: [(SocketAddr, _); 2] = [
            ((near.ipv4, 7).into(), ErrorKind::HostUnreachable),
            ((near.ipv6, 7).into(), ErrorKind::PermissionDenied),
        ];
        for (server, prohibited) in ends {
            let refusal = far.run(|| TcpStream::connect_timeout(&server, PATIENCE)).unwrap_err();
            assert_eq!(refusal.kind(), ErrorKind::ConnectionRefused);

            let socket = far.run(|| UdpSocket::bind("[::]:0")).unwrap();
            socket.set_read_timeout(Some(PATIENCE)).unwrap();
            socket.connect(server).unwrap();
            socket.send(b"?").unwrap();
            assert_eq!(socket.recv(&mut [0]).unwrap_err().kind(), prohibited, "{server}");
        }
        assert_eq!(host.status().total("rejected"), 4);
    }
}

#[test]
fn tshark_finds_the_excess_marked_with_its_ecn_and_checksums_intact() {
    let host = Host::enforcing(&one_packet("action = 'mark'; dscp = 'cs1'"));
    let expedited = |from, ecn: u8| udp().from(from).traffic_class(46 << 2 | ecn);
    let cases = [
        (expedited(V4, 1), "46 1 1 1"),
        (expedited(V4, 1), "8 1 1 1"),
        (expedited(V4, 3).ipv4_options(&[1; 8]).vlan(7), "7 8 3 1 1"),
        (expedited(V4, 0).fragment(1480, false), "8 0 1"),
        (expedited(V6, 2), "8 2 0x000000 1"),
        (expedited(V6, 3).vlan(7).fragment(1480, false), "7 8 3 0x000000"),
        (tcp().flags(RST).from(V4).traffic_class(46 << 2), "46 0 1"),
    ];
    let fields = "vlan.id ip.dsfield.dscp ip.dsfield.ecn ip.checksum.status \
        ipv6.tclass.dscp ipv6.tclass.ecn ipv6.flow udp.checksum.status";
    Tshark::on(&host, host.near(), FROM_PEER, cases.len(), fields).expect(&host, &cases);
    let status = host.status();
    assert_eq!((status.rule("excess", "marked"), status.total("dropped")), (5, 0));
}

#[test]
fn tshark_finds_the_excess_on_the_scrubber_s_wire() {
    let host = bare();
    let scrubber = internet::wire_for_floods(&host.wire).unwrap();
    scrubber.host.namespace.ip("link set host1 address 02:00:00:00:01:01").unwrap();
    let away = "action = 'redirect'; redirect-to = 'host1'";
    let addressed = format!("port = 7; {away}; redirect-mac = '02:00:00:00:01:99'");
    let _daemon = host.enforce(&(one_packet(away) + &deny("addressed", &addressed)));
    let cases = [
        (udp().from(V4), ""),
        (udp().from(V4).length(1400), "1400 02:00:00:00:00:02 02:00:00:00:00:01 100.64.0.1 1"),
        (udp().from(V6).vlan(7), "66 02:00:00:00:00:02 02:00:00:00:00:01 7 3fff::1 1"),
        (udp().from(V4).port(7).length(60), "60 02:00:00:00:01:01 02:00:00:00:01:99 100.64.0.1 1"),
    ];
    let fields = "frame.len eth.src eth.dst vlan.id ip.src ipv6.src udp.checksum.status";
    Tshark::on(&host, &scrubber.peer, "not ether multicast", 3, fields).expect(&host, &cases);
    assert_eq!((host.status().total("redirected"), host.delivered()), (3, 1));
}

#[test]
fn a_missing_redirect_target_is_refused_and_a_recreated_one_is_used_again() {
    let host = bare();
    let policy = deny("away", "port = 9; action = 'redirect'; redirect-to = 'out'");
    let complaint = host.spawn_daemon(&policy, "").wait().failure();
    assert!(
        complaint.contains("\"away\" on line 1") && complaint.contains("named \"out\""),
        "{complaint}"
    );

    let ip = |arguments| host.wire.host.namespace.ip(arguments).unwrap();
    ip("link add name out type veth peer name scrubber");
    let daemon = host.enforce(&policy);
    let redirected = || (host.send(&udp(), 1), host.status().total("redirected"));
    assert_eq!(redirected(), (0, 1));
    ip("link delete out");
    daemon.await_log("dropped, not redirected");
    assert_eq!(redirected(), (0, 1));
    ip("link add name out type veth peer name scrubber");
    daemon.await_log("redirected to out again");
    assert_eq!(redirected(), (0, 2));
}

#[test]
fn explain_and_the_counters_agree_and_the_kill_switch_stops_every_outcome() {
    let actions = ["'reject'", "'mark'", "'redirect'; redirect-to = 'lo'"];
    let rule = |(port, action)| {
        limit(
            &format!("{port}"),
            &format!("port = {port}; per = 'total'; rate = '1/day'; action = {action}"),
        )
    };
    let host = Host::enforcing(&(1..).zip(actions).map(rule).collect::<String>());
    let explain = |port: u16| {
        let report = host
            .limiter(&format!("explain --from {V4} --protocol udp --port {port} --json"))
            .json();
        format!("{} {}", report["verdict"], report["reason"]).replace('"', "")
    };
    let round = || [1, 2, 3].map(|port| host.repeat(&udp().from(V4).port(port), 5));
    let counts = || {
        let status = host.status();
        ["rejected", "marked", "redirected", "would_mark", "would_drop"].map(|it| status.total(it))
    };
    assert_eq!([1, 2, 3].map(explain), ["pass admitted"; 3]);
    assert_eq!(round(), [4, 0, 4]);
    assert_eq!(counts(), [4, 4, 4, 0, 0]);
    assert_eq!([1, 2, 3].map(explain), ["drop rejected", "pass marked", "drop redirected"]);
    let status = host.limiter("status").success();
    assert!(
        ["4 rejected", "4 marked", "4 redirected"].iter().all(|it| status.contains(it)),
        "{status}"
    );

    host.limiter("disable").success();
    assert_eq!(round(), [0; 3]);
    wait_until("all are counted", || counts() == [4, 4, 4, 5, 10]);
    assert_eq!(
        [1, 2, 3].map(explain),
        ["would-drop limited", "pass would-mark", "would-drop limited"]
    );
}
