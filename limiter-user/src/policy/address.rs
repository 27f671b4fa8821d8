//! Prefixes and sets of addresses, IPv4 and IPv6 alike.

use std::net::IpAddr;

use super::Ranges;

/// A network whose host bits are zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Prefix {
    network: IpAddr,
    length: u8,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Addresses {
    pub v4: Ranges<u32>,
    pub v6: Ranges<u128>,
    /// How the policy wrote them, for showing: prefixes and the names of list files.
    pub written: Vec<String>,
}
