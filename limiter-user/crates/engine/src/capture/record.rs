//! Presents one captured packet as the Ethernet frame that XDP would have seen.

use std::net::IpAddr;

use limiter_common::parse::Frame;

use super::link::{ETHERNET_HEADER, IPV4, IPV6, VLAN_TAGS};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Received,
    Sent,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Record<'a> {
    /// Nanoseconds since the first record, on a clock that never steps back.
    pub time: u64,
    /// Nanoseconds since 1970, as the file has them.
    pub stamp: u64,
    /// The length on the wire, from the Ethernet header on and without FCS.
    pub length: u32,
    /// `None` if the file does not record the direction.
    pub direction: Option<Direction>,
    /// As much of the frame as was captured. Other link types get a made-up Ethernet header.
    pub bytes: &'a [u8],
}

impl Record<'_> {
    /// Returns the source and destination. Unlike the parser, this works on a malformed packet.
    #[inline]
    pub fn addresses(&self) -> Option<(IpAddr, IpAddr)> {
        match self.network()? {
            (IPV4, ip) => pair::<4>(ip.get(12..)?),
            (IPV6, ip) => pair::<16>(ip.get(8..)?),
            _ => None,
        }
    }

    /// Returns true if the frame is IP, or may be, and was cut off before its addresses.
    pub fn lacks_addresses(&self) -> bool {
        matches!(self.network(), None | Some((IPV4 | IPV6, _))) && self.addresses().is_none()
    }

    /// Returns the EtherType under the VLAN tags, and what follows it.
    #[inline]
    fn network(&self) -> Option<(u16, &[u8])> {
        let mut rest = self.bytes.get(ETHERNET_HEADER - 2..)?;
        loop {
            let (ether_type, payload) = rest.split_first_chunk()?;
            match u16::from_be_bytes(*ether_type) {
                tag if VLAN_TAGS.contains(&tag) => rest = payload.get(2..)?,
                ether_type => return Some((ether_type, payload)),
            }
        }
    }
}

fn pair<const N: usize>(bytes: &[u8]) -> Option<(IpAddr, IpAddr)>
where
    IpAddr: From<[u8; N]>,
{
    let (source, rest) = bytes.split_first_chunk::<N>()?;
    Some(((*source).into(), (*rest.first_chunk::<N>()?).into()))
}

impl Frame for Record<'_> {
    const RECORDED: bool = true;

    #[inline(always)]
    fn bytes(&self, offset: usize, length: usize) -> Option<&[u8]> {
        self.bytes.get(offset..offset + length)
    }

    #[inline(always)]
    fn length(&self, _expected: usize) -> usize {
        self.length as usize
    }
}
