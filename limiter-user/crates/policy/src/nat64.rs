//! NAT64 prefixes, whose addresses each carry the address of an IPv4 client (RFC 6052).

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use limiter_common::abi::Nat64Prefix;

use crate::{Error, Mistake, Prefix, table::Field, text::quoted};

const WELL_KNOWN: (Ipv6Addr, u8) = (Ipv6Addr::new(0x64, 0xff9b, 0, 0, 0, 0, 0, 0), 96);
const LENGTHS: [u8; 6] = [32, 40, 48, 56, 64, 96];
/// How many prefixes a policy may name beside the well-known one.
const MAX_NAMED: usize = 3;

/// The NAT64 prefixes of a policy. No two overlap, and the well-known one is always among them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Nat64 {
    named: Vec<(Ipv6Addr, u8)>,
}

impl Nat64 {
    /// Returns the address and length of each prefix, the well-known one first.
    pub fn prefixes(&self) -> impl Iterator<Item = (Ipv6Addr, u8)> + '_ {
        [WELL_KNOWN].into_iter().chain(self.named.iter().copied())
    }

    /// Returns the prefixes that the policy names, as the data path reads them.
    pub fn named(&self) -> impl Iterator<Item = Nat64Prefix> + '_ {
        self.named.iter().copied().map(to_abi)
    }

    /// Returns the IPv4 address that `address` carries, or `address` if it is in no NAT64 prefix.
    pub fn translate(&self, address: IpAddr) -> IpAddr {
        let IpAddr::V6(v6) = address else { return address };
        let bits = v6.to_bits();
        let carried = self.carried_ranges(bits, bits).next();
        carried.map_or(address, |(v4, _)| Ipv4Addr::from_bits(v4).into())
    }

    /// Returns the IPv4 range that the IPv6 range `first..=last` carries in each prefix it touches.
    pub(crate) fn carried_ranges(
        &self,
        first: u128,
        last: u128,
    ) -> impl Iterator<Item = (u32, u32)> + '_ {
        self.prefixes().filter_map(move |(network, length)| {
            let first = first.max(network.to_bits());
            let last = last.min(network.to_bits() | u128::MAX >> length);
            let prefix = to_abi((network, length));
            let extract = |address: u128| prefix.extract(&[(address >> 64) as u64, address as u64]);
            extract(first).zip(extract(last)).filter(|(low, high)| first <= last && low <= high)
        })
    }

    pub(crate) fn read(field: Field<'_>) -> Result<Self, Error> {
        let mut nat64 = Self::default();
        for item in field.items()? {
            let prefix = item.parse(|text| nat64.parse_next(text.trim()))?;
            nat64.named.push(prefix);
        }
        Ok(nat64)
    }

    /// Parses one more prefix, and checks it against those that came before it.
    fn parse_next(&self, text: &str) -> Result<(Ipv6Addr, u8), Mistake> {
        let refuse = |fault: &str, remedy: &str| {
            Err(Mistake::new(format!("the NAT64 prefix {} {fault}", quoted(text)), remedy))
        };
        let prefix: Prefix = text.parse()?;
        let network = match prefix.network() {
            IpAddr::V6(v6)
                if !(v6.is_unspecified() || v6.is_multicast() || v6.is_unicast_link_local()) =>
            {
                v6
            }
            _ => {
                let remedy = "write the prefix of your translator, such as \"2001:db8:64::/96\"";
                return refuse("is not a routable IPv6 prefix", remedy);
            }
        };
        let written = text.split_once('/').and_then(|(address, _)| address.parse().ok());
        let overlapping = (self.prefixes())
            .map(|(network, length)| Prefix::new(network.into(), length))
            .find(|other| other.contains(prefix.first()) || prefix.contains(other.first()));
        if !LENGTHS.contains(&prefix.length()) {
            refuse(
                "has a length that RFC 6052 does not allow",
                "use /32, /40, /48, /56, /64 or /96",
            )
        } else if written != Some(network) {
            refuse("has host bits set", &format!("write \"{prefix}\""))
        } else if let Some(other) = overlapping {
            let remedy = match other.network() == WELL_KNOWN.0 {
                true => "remove it; the well-known prefix always applies",
                false => "remove one of them",
            };
            refuse(&format!("overlaps {other}"), remedy)
        } else if self.named.len() == MAX_NAMED {
            refuse("is one too many", &format!("name at most {MAX_NAMED} prefixes"))
        } else {
            Ok((network, prefix.length()))
        }
    }
}

fn to_abi((network, length): (Ipv6Addr, u8)) -> Nat64Prefix {
    let bits = network.to_bits();
    Nat64Prefix { high: (bits >> 64) as u64, middle: (bits >> 32) as u32, length: length.into() }
}
