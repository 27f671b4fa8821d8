//! Finds the client's address behind the trusted proxies.

use std::net::{IpAddr, SocketAddr};

use limiter_policy::{Addresses, Nat64, Prefix};

/// The proxies whose `X-Forwarded-For` is trusted: loopback, and those that the policy lists.
#[derive(Default)]
pub(crate) struct Proxies {
    pub listed: Addresses,
    pub nat64: Nat64,
}

impl Proxies {
    /// A NAT64 address that carries 127.0.0.1 comes from the network, so it is not loopback.
    pub(crate) fn include(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        address.is_loopback() || self.listed.contains(address)
    }

    /// Returns true if a ban on `prefix` would hit a proxy.
    pub(crate) fn overlap(&self, prefix: Prefix) -> bool {
        self.listed.touches(prefix)
            || prefix.contains([127, 0, 0, 1].into())
            || prefix.contains(std::net::Ipv6Addr::LOCALHOST.into())
            || prefix.network().is_loopback()
    }

    /// Returns the last hop that is not a proxy, as an IPv4 address if it came through NAT64. Each
    /// proxy appends its own peer to `X-Forwarded-For`, so everything before that hop was written
    /// by the client. A proxy that sends an unreadable address counts as the client itself.
    pub(crate) fn client<'a>(
        &self,
        peer: IpAddr,
        forwarded: impl DoubleEndedIterator<Item = &'a [u8]>,
    ) -> IpAddr {
        let mut hops = forwarded.rev().flat_map(|line| line.rsplit(|&byte| byte == b','));
        let mut client = peer.to_canonical();
        while self.include(client)
            && let Some(hop) = hops.next().and_then(address)
        {
            client = hop;
        }
        // A proxy keeps its listed address, which is what protects it from bans.
        if self.include(client) { client } else { self.nat64.translate(client) }
    }
}

/// Parses one hop, to which some proxies add a port or brackets.
fn address(hop: &[u8]) -> Option<IpAddr> {
    let hop = str::from_utf8(hop.trim_ascii()).ok()?;
    let bare = hop.strip_prefix('[').and_then(|it| it.strip_suffix(']')).unwrap_or(hop);
    let address = bare.parse().or_else(|_| hop.parse().map(|it: SocketAddr| it.ip()));
    address.ok().map(|it| it.to_canonical())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_client_is_the_last_hop_that_is_not_a_proxy() {
        let listed = ["10.0.0.0/8".parse().unwrap()].into_iter().collect();
        let proxies = Proxies { listed, ..Proxies::default() };
        let cases: [(&str, &[&str], &str); 12] = [
            ("127.0.0.1", &[], "127.0.0.1"),
            ("::ffff:127.0.0.1", &["192.0.2.1"], "192.0.2.1"),
            ("::1", &["198.51.100.1, 192.0.2.1,10.0.0.1"], "192.0.2.1"),
            ("::1", &["198.51.100.1", "192.0.2.1", "10.0.0.1"], "192.0.2.1"),
            ("::1", &["\"junk, 127.0.0.1, 192.0.2.1:4711"], "192.0.2.1"),
            ("::1", &["[2001:db8::1]:443, [::1]"], "2001:db8::1"),
            ("::1", &["::ffff:192.0.2.1"], "192.0.2.1"),
            ("::1", &["192.0.2.1, unknown, 10.0.0.1"], "10.0.0.1"),
            ("::1", &["10.0.0.2, 10.0.0.1"], "10.0.0.2"),
            ("::1", &["64:ff9b::c000:201"], "192.0.2.1"),
            ("::1", &["192.0.2.1, 64:ff9b::7f00:1"], "127.0.0.1"),
            ("192.0.2.9", &["192.0.2.1"], "192.0.2.9"),
        ];
        for (peer, lines, expected) in cases {
            let client =
                proxies.client(peer.parse().unwrap(), lines.iter().map(|it| it.as_bytes()));
            assert_eq!(client.to_string(), expected, "{lines:?} from {peer}");
        }
    }
}
