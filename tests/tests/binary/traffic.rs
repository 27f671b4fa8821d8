//! Real sockets on both ends of the wire, so the kernel writes the packets and not the test.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    thread,
    time::Duration,
};

use limiter_lab::End;
use limiter_tests::daemon::{Instance, PATIENCE, wait_until};

use crate::DENY_ALL;

#[test]
fn arp_and_neighbour_discovery_work_with_everything_denied() {
    // Either side may solicit, so the limiter must pass both solicitations and replies.
    for host_asks in [true, false] {
        let host = Instance::new();
        let _daemon = host.enforce(DENY_ALL);
        let (near, far) = (&host.wire.host, &host.wire.peer);
        let (asker, asked) = if host_asks { (near, far) } else { (far, near) };

        for (own, other) in addresses(asker).into_iter().zip(addresses(asked)) {
            udp_socket(asker, own).send_to(b"hello", (other, 9)).unwrap();
            wait_until("the neighbour is known", || {
                asker.namespace.ip(&format!("neighbour show {other}")).unwrap().contains("REACH")
            });
        }
        wait_until("the rest is denied", || host.status().rule("everything", "dropped") >= 2);
        assert_eq!(host.delivered(), 0);
    }
}

#[test]
fn a_limit_on_new_connections_leaves_an_established_one_alone() {
    let host = Instance::new();
    let _daemon = host.enforce(
        r#"
        [[limit]]
        name = "connections"
        protocol = "tcp"
        port = 443
        only = "new-connections"
        per = "source"
        rate = "1/h"
        burst = 2
        "#,
    );
    let (near, far) = (&host.wire.host, &host.wire.peer);
    for address in addresses(near) {
        let address = SocketAddr::new(address, 443);
        let listener = near.namespace.run(|| TcpListener::bind(address)).unwrap();
        let connect = |wait| far.namespace.run(|| TcpStream::connect_timeout(&address, wait));
        let mut client = connect(PATIENCE).unwrap();
        let (mut server, _) = listener.accept().unwrap();
        let _second = connect(PATIENCE).unwrap();

        let before = host.status().total("dropped");
        assert!(connect(Duration::from_millis(100)).is_err());
        let refused = host.status().total("dropped");
        assert!(refused > before);

        let upload: Vec<u8> = (0..2_000_000_u32).map(|n| (n % 251) as u8).collect();
        let mut received = vec![0; upload.len()];
        client.set_write_timeout(Some(PATIENCE)).unwrap();
        server.set_read_timeout(Some(PATIENCE)).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| client.write_all(&upload).unwrap());
            server.read_exact(&mut received).unwrap();
        });
        assert!(received == upload);
        assert_eq!(host.status().total("dropped"), refused);
    }
}

#[test]
fn a_large_dns_answer_arrives_in_fragments() {
    let host = Instance::new();
    let _daemon = host.enforce(
        r#"
        [[limit]]
        name = "answers"
        protocol = "udp"
        source-port = 53
        per = "source"
        rate = "1/h"
        burst = 2

        [[limit]]
        name = "fragments"
        only = "fragments"
        per = "source"
        rate = "1/h"
        burst = 10
        "#,
    );
    let (near, far) = (&host.wire.host, &host.wire.peer);
    let answer: Vec<u8> = (0..4000_u32).map(|n| (n % 251) as u8).collect();
    for (own, other) in addresses(near).into_iter().zip(addresses(far)) {
        let resolver = udp_socket(near, own);
        let server = far.namespace.run(|| UdpSocket::bind((other, 53))).unwrap();
        server.send_to(&answer, resolver.local_addr().unwrap()).unwrap();

        let mut received = [0; 8000];
        let length = resolver.recv(&mut received).unwrap();
        assert!(received[..length] == answer);
    }
    let status = host.status();
    assert_eq!([status.rule("answers", "matched"), status.total("dropped")], [2, 0]);
    assert!(status.rule("fragments", "matched") >= 4);
}

fn addresses(end: &End) -> [IpAddr; 2] {
    [end.ipv4.into(), end.ipv6.into()]
}

fn udp_socket(end: &End, address: IpAddr) -> UdpSocket {
    let socket = end.namespace.run(|| UdpSocket::bind((address, 0))).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}
