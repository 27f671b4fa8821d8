//! Converts the frames of each supported link type to Ethernet.

use std::ops::Range;

use anyhow::{Result, bail};

use super::Direction;

pub(super) const ETHERNET_HEADER: usize = 14;
pub(super) const IPV4: u16 = 0x0800;
pub(super) const IPV6: u16 = 0x86dd;
pub(super) const VLAN_TAGS: [u16; 3] = [0x8100, 0x88a8, 0x9100];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    Ethernet,
    Cooked,
    Cooked2,
    Raw,
    Loopback,
}

impl Link {
    pub fn new(number: u16) -> Result<Self> {
        Ok(match number {
            1 => Self::Ethernet,
            113 => Self::Cooked,
            276 => Self::Cooked2,
            // Old files have their system's own number for raw IP, 12 or 14.
            12 | 14 | 101 | 228 | 229 => Self::Raw,
            0 | 108 => Self::Loopback,
            _ => bail!(
                "its link type is {} ({number}); capture on Ethernet, raw IP or loopback, \
                 or with `tcpdump -i any`",
                name(number)
            ),
        })
    }

    /// Returns the size of the link-layer header.
    pub fn header(self) -> usize {
        match self {
            Self::Ethernet => ETHERNET_HEADER,
            Self::Cooked => 16,
            Self::Cooked2 => 20,
            Self::Raw => 0,
            Self::Loopback => 4,
        }
    }

    /// Writes an Ethernet header over whatever stands before the packet's payload, so that the
    /// payload need not move. Returns where the frame then is.
    pub fn reframe(
        self,
        buffer: &mut [u8],
        packet: Range<usize>,
    ) -> (Range<usize>, Option<Direction>) {
        let Some((header, payload)) = buffer[packet.clone()].split_at_checked(self.header()) else {
            return (0..0, None);
        };
        let number = |at: usize| u16::from_be_bytes([header[at], header[at + 1]]);
        let (ether_type, sender, direction) = match self {
            Self::Ethernet => return (packet, None),
            Self::Cooked => (number(14), &header[6..12], Some(direction(header[1]))),
            Self::Cooked2 => (number(0), &header[12..18], Some(direction(header[10]))),
            Self::Raw if payload.first().is_some_and(|byte| byte >> 4 == 6) => {
                (IPV6, &[0; 6][..], None)
            }
            Self::Raw => (IPV4, &[0; 6][..], None),
            // The family is a small number, in the byte order of whoever captured it.
            Self::Loopback => (family(header[0] | header[3]), &[0; 6][..], None),
        };
        let mut ethernet = [0; ETHERNET_HEADER];
        ethernet[6..12].copy_from_slice(sender);
        ethernet[12..].copy_from_slice(&ether_type.to_be_bytes());
        let start = packet.start + self.header() - ETHERNET_HEADER;
        buffer[start..start + ETHERNET_HEADER].copy_from_slice(&ethernet);
        (start..packet.end, direction)
    }
}

fn direction(packet_type: u8) -> Direction {
    if packet_type == libc::PACKET_OUTGOING { Direction::Sent } else { Direction::Received }
}

fn family(number: u8) -> u16 {
    match number {
        2 => IPV4,
        // Linux, Windows, NetBSD and OpenBSD, FreeBSD, macOS.
        10 | 23 | 24 | 28 | 30 => IPV6,
        _ => 0,
    }
}

/// Returns libpcap's name for a link type.
fn name(number: u16) -> &'static str {
    match number {
        6 => "IEEE802_5, Token Ring",
        7 | 129 => "ARCNET",
        8 => "SLIP",
        9 | 50 | 51 | 166 | 204 => "PPP",
        10 => "FDDI",
        100 | 106 | 123 => "ATM",
        104 | 112 => "C_HDLC, Cisco HDLC",
        105 => "IEEE802_11, Wi-Fi",
        107 => "FRELAY, Frame Relay",
        109 => "ENC, IPsec",
        117 => "PFLOG",
        119 => "IEEE802_11_PRISM, Wi-Fi",
        127 => "IEEE802_11_RADIO, Wi-Fi with radiotap",
        139..=141 => "SS7",
        147..=162 => "USER, for private use",
        163 => "IEEE802_11_RADIO_AVS, Wi-Fi",
        130..=137 | 164 | 167 | 168 | 178..=181 => "JUNIPER",
        187 | 201 | 251 | 254..=256 => "BLUETOOTH",
        186 | 189 | 220 | 249 | 266 | 288 => "USB",
        192 => "PPI",
        195 | 215 | 230 | 283 => "IEEE802_15_4",
        197 => "ERF",
        226 => "IPNET",
        227 => "CAN_SOCKETCAN",
        231 => "DBUS",
        239 => "NFLOG",
        242 => "IPOIB, IP over InfiniBand",
        247 => "INFINIBAND",
        252 => "WIRESHARK_UPPER_PDU",
        253 => "NETLINK",
        258 => "PKTAP",
        271 => "VSOCK",
        274 => "ETHERNET_MPACKET",
        _ => "unknown",
    }
}
