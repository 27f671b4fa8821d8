//! Sockets that `SO_BINDTODEVICE` ties to a device above the guarded interface are not unsolicited.
//!
//! A macvlan stands in for a VLAN, which not every kernel has. Both are stacked in the same way.

use std::{
    io::{Read, Write},
    net::{IpAddr, SocketAddr, TcpListener, TcpStream, UdpSocket},
    os::fd::{AsFd, AsRawFd},
};

use limiter_lab::{
    End,
    packet::{tcp, udp},
};
use limiter_tests::daemon::{Instance, PATIENCE, wait_until};
use nix::sys::{
    signal::Signal,
    socket::{self, SockaddrStorage, setsockopt, sockopt::BindToDevice},
};

use crate::{
    host::{bare, tcp_socket},
    sockets::STRAY,
};

const BRIDGE: &[&str] = &["link add upper type bridge", "link set host0 master upper"];
const MACVLAN: &[&str] = &["link add upper link host0 type macvlan mode passthru"];
const MACVLAN_ON_BRIDGE: &[&str] = &[
    "link add middle up type bridge",
    "link set host0 master middle",
    "link add upper link middle type macvlan mode passthru",
];

/// Runs the `ip` commands that create the device `upper`, and moves the host's addresses to it.
fn stack(host: &Instance, commands: &[&str]) {
    let (End { namespace, ipv4, ipv6, .. }, peer) = (&host.wire.host, &host.wire.peer);
    let ip = |command: &str| namespace.ip(command).unwrap();
    ip("address flush dev host0");
    commands.iter().for_each(|command| drop(ip(command)));
    ip("link set upper up");
    ip(&format!("address add {ipv4}/24 dev upper"));
    ip(&format!("address add {ipv6}/64 dev upper nodad"));
    for neighbour in addresses(peer) {
        ip(&format!("neighbour replace {neighbour} lladdr 02:00:00:00:00:02 dev upper"));
    }
    wait_until("the device is up", || ip("link show upper").contains("state UP"));
}

fn addresses(end: &End) -> [IpAddr; 2] {
    [end.ipv4.into(), end.ipv6.into()]
}

fn bound_to<S: AsFd + Send>(host: &Instance, device: &str, open: impl FnOnce() -> S + Send) -> S {
    let socket = host.wire.host.namespace.run(open);
    setsockopt(&socket, BindToDevice, &device.into()).unwrap();
    socket
}

fn assert_carries_data(mut sender: TcpStream, mut receiver: TcpStream) {
    receiver.set_read_timeout(Some(PATIENCE)).unwrap();
    sender.write_all(b"data").unwrap();
    let mut data = [0; 4];
    receiver.read_exact(&mut data).unwrap();
    assert_eq!(&data, b"data");
}

#[test]
fn bound_servers_are_reached_from_the_first_packet_and_with_the_daemon_dead() {
    for devices in [BRIDGE, MACVLAN, MACVLAN_ON_BRIDGE] {
        let host = bare();
        stack(&host, devices);
        let (near, far) = (&host.wire.host, &host.wire.peer.namespace);
        let listen = |address: IpAddr| {
            let listener = bound_to(&host, "upper", || TcpListener::bind((address, 0)).unwrap());
            let server = bound_to(&host, "upper", || UdpSocket::bind((address, 0)).unwrap());
            server.set_read_timeout(Some(PATIENCE)).unwrap();
            (listener, server)
        };
        let servers = addresses(near).map(listen);
        host.enforce(STRAY).stop(Signal::SIGKILL);

        for (listener, server) in &servers {
            let address = listener.local_addr().unwrap();
            let client = far.run(|| TcpStream::connect_timeout(&address, PATIENCE)).unwrap();
            assert_carries_data(client, listener.accept().unwrap().0);
            let client = far.run(|| UdpSocket::bind("[::]:0")).unwrap();
            client.send_to(b"query", server.local_addr().unwrap()).unwrap();
            assert_eq!(server.recv(&mut [0; 8]).unwrap(), 5);
        }
        assert_eq!(host.status().rule("stray", "dropped"), 0);
        assert_eq!((host.send(&udp().port(9), 5), host.send(&tcp().port(9), 5)), (0, 0));
    }
}

#[test]
fn the_host_s_own_bound_connections_get_their_replies() {
    let host = bare();
    stack(&host, BRIDGE);
    let _daemon = host.enforce(STRAY);
    let far = &host.wire.peer;
    for address in addresses(far) {
        let listener = far.namespace.run(|| TcpListener::bind((address, 80))).unwrap();
        let client = bound_to(&host, "upper", || tcp_socket(address));
        let server = SockaddrStorage::from(SocketAddr::new(address, 80));
        socket::connect(client.as_raw_fd(), &server).unwrap();
        assert_carries_data(listener.accept().unwrap().0, client);

        let server = far.namespace.run(|| UdpSocket::bind((address, 53))).unwrap();
        let own = host.wire.host.address_like(address);
        let client = bound_to(&host, "upper", || UdpSocket::bind((own, 0)).unwrap());
        client.connect((address, 53)).unwrap();
        client.set_nonblocking(true).unwrap();
        wait_until("a reply arrives", || {
            server.send_to(b"reply", client.local_addr().unwrap()).unwrap();
            client.recv(&mut [0; 8]).is_ok()
        });
    }
}

#[test]
fn a_port_is_open_only_for_its_protocol_while_a_socket_above_the_interface_has_it() {
    let host = bare();
    host.add_wire();
    let _daemon = host.enforce("version = 1");
    host.reload(STRAY, "").success();
    stack(&host, BRIDGE);
    let bind = |device, port| bound_to(&host, device, || UdpSocket::bind(("::", port)).unwrap());
    // The kernel-side filter holds fewer ports than this.
    let (_elsewhere, above) =
        (bind("host1", 999), Vec::from_iter((1000..1100).map(|it| bind("upper", it))));
    wait_until("the last port opens", || host.send(&udp().port(1099), 1) == 1);
    assert_eq!(host.send(&udp().port(1000), 1), 1);

    let dropped = || host.status().rule("stray", "dropped");
    let before = dropped();
    assert_eq!((host.send(&tcp().port(1000), 1), host.send(&udp().port(999), 1)), (0, 0));
    assert_eq!(dropped(), before + 2);
    drop(above);
    wait_until("the port closes", || {
        host.send(&udp().port(1000), 1);
        dropped() > before + 2
    });
}
