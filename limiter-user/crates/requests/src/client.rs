//! Who sent a request, by the word of the proxies that are believed.

use std::net::{IpAddr, SocketAddr};

use limiter_policy::{Addresses, Prefix};

/// Loopback, and those that the policy lists.
#[derive(Clone, Debug, Default)]
pub struct Proxies(pub Addresses);

impl Proxies {
    pub fn include(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        address.is_loopback() || self.0.contains(address)
    }

    /// Whether a ban on `prefix` would hit one.
    pub fn reach_into(&self, prefix: Prefix) -> bool {
        self.0.touches(prefix)
            || prefix.contains([127, 0, 0, 1].into())
            || prefix.contains(std::net::Ipv6Addr::LOCALHOST.into())
            || prefix.network().is_loopback()
    }

    /// The last hop that is no proxy. Each proxy appends its own peer to `X-Forwarded-For`, so
    /// all that comes before that hop is the client's own word. A proxy that names its peer
    /// unreadably is taken for the client itself.
    pub fn client<'a>(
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
        client
    }
}

/// Some proxies add a port, or brackets.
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
    fn the_client_is_the_last_hop_that_is_no_proxy() {
        let proxies = Proxies(["10.0.0.0/8".parse().unwrap()].into_iter().collect());
        let cases: [(&str, &[&str], &str); 10] = [
            ("127.0.0.1", &[], "127.0.0.1"),
            ("::ffff:127.0.0.1", &["192.0.2.1"], "192.0.2.1"),
            ("::1", &["198.51.100.1, 192.0.2.1,10.0.0.1"], "192.0.2.1"),
            ("::1", &["198.51.100.1", "192.0.2.1", "10.0.0.1"], "192.0.2.1"),
            ("::1", &["\"junk, 127.0.0.1, 192.0.2.1:4711"], "192.0.2.1"),
            ("::1", &["[2001:db8::1]:443, [::1]"], "2001:db8::1"),
            ("::1", &["::ffff:192.0.2.1"], "192.0.2.1"),
            ("::1", &["192.0.2.1, unknown, 10.0.0.1"], "10.0.0.1"),
            ("::1", &["10.0.0.2, 10.0.0.1"], "10.0.0.2"),
            ("192.0.2.9", &["192.0.2.1"], "192.0.2.9"),
        ];
        for (peer, lines, expected) in cases {
            let client =
                proxies.client(peer.parse().unwrap(), lines.iter().map(|it| it.as_bytes()));
            assert_eq!(client.to_string(), expected, "{lines:?} from {peer}");
        }
    }
}
