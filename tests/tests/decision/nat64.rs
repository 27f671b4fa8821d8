//! Clients behind NAT64 count and match as the IPv4 addresses that they have.

use limiter_lab::packet::{Packet, udp};
use limiter_tests::{
    on_both,
    scene::{Backend, rules::*},
};

use crate::traffic::{SECOND, v4};

on_both!(
    each_client_has_its_ipv4_bucket,
    a_policy_can_name_prefixes_of_every_length,
    sources_match_as_ipv4_and_destinations_as_ipv6,
    a_destination_has_one_bucket_for_translated_and_native_clients,
    a_ban_on_either_address_holds,
);

/// Returns a packet from the address of [`v4`], behind the well-known prefix.
fn translated() -> Packet {
    udp().from("64:ff9b::c000:201")
}

fn neighbour() -> Packet {
    udp().from("64:ff9b::c633:6401")
}

fn ten_per(key: &str) -> String {
    limit("ten", &format!("per = '{key}'; rate = '1/h'; burst = 10"))
}

fn each_client_has_its_ipv4_bucket(backend: Backend) {
    let scene = backend.scene(&ten_per("source"));
    assert_eq!(scene.send(&v4(), 4), 4);
    assert_eq!([scene.drain(&translated()), scene.drain(&neighbour())], [6, 10]);
    // This IPv6 source starts with the same 32 bits as the client, and is somebody else.
    assert_eq!(scene.drain(&udp().from("c000:201::1")), 10);
}

fn a_policy_can_name_prefixes_of_every_length(backend: Backend) {
    for (prefix, client) in [
        ("2001:db8::/32", "2001:db8:c000:201::"),
        ("2001:db8:100::/40", "2001:db8:1c0:2:1::"),
        ("2001:db8:122:344::/64", "2001:db8:122:344:c0:2:100:0"),
        ("2001:db8:1:2:0:3::/96", "2001:db8:1:2:0:3:c000:201"),
    ] {
        let scene = backend.scene(&format!("nat64 = ['{prefix}']\n{}", ten_per("source")));
        assert_eq!(scene.send(&translated(), 3) + scene.send(&v4(), 3), 6);
        assert_eq!(scene.drain(&udp().from(client)), 4, "{prefix}");
    }
}

fn sources_match_as_ipv4_and_destinations_as_ipv6(backend: Backend) {
    let scene = backend
        .scene(&(deny("from", "from = '192.0.2.0/24'") + &deny("to", "to = '2001:db8::53'")));
    assert_eq!(scene.send(&translated().to("2001:db8::54"), 1), 0);
    assert_eq!(scene.send(&neighbour().to("2001:db8::54"), 1), 1);
    assert_eq!(scene.send(&neighbour().to("2001:db8::53"), 1), 0);
}

fn a_destination_has_one_bucket_for_translated_and_native_clients(backend: Backend) {
    let scene = backend.scene(&ten_per("destination"));
    assert_eq!(scene.send(&udp().from("2001:db8::1").to("2001:db8::53"), 7), 7);
    assert_eq!(scene.drain(&translated().to("2001:db8::53")), 3);
}

fn a_ban_on_either_address_holds(backend: Backend) {
    let mut scene = backend.scene("version = 1");
    for address in ["192.0.2.1", "64:ff9b::c000:201"] {
        scene.ban(&[(address, SECOND)]);
        assert_eq!(
            [scene.send(&translated(), 1), scene.send(&neighbour(), 1)],
            [0, 1],
            "{address}"
        );
    }
}
