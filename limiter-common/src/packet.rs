//! The parser: from a frame to the facts that rules ask about.

use bytemuck::{Pod, Zeroable};
use network_types::{
    eth::EthHdr,
    ip::{Ipv4Hdr, Ipv6Hdr},
    udp::UdpHdr,
    vlan::VlanHdr,
};

use crate::{
    frame::{Frame, Header, header},
    kind::{self, Kind, Transport},
    layout::Field,
    opaque::{at_mut, opaque},
};

pub const MAX_VLAN_TAGS: usize = 2;
pub const MAX_EXTENSIONS: usize = 8;
/// The transport header must start within this many bytes of the frame's start.
pub const MAX_DEPTH: usize = 1024;
/// The UDP payload that rules may look at. A first fragment cannot leave it for the next.
pub const PAYLOAD_SEEN: usize = 16;
/// The parser reads no byte past this.
pub const MAX_READ: usize = MAX_DEPTH + UdpHdr::LEN + PAYLOAD_SEEN;

const IPV4: u16 = 0x0800_u16.to_be();
const IPV6: u16 = 0x86dd_u16.to_be();
const VLAN_TAGS: [u16; 3] = [0x8100_u16.to_be(), 0x88a8_u16.to_be(), 0x9100_u16.to_be()];

const MORE_FRAGMENTS: u16 = 0x2000;
const POSITION: u16 = 0x1fff;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const FRAGMENT: u8 = 44;
const DESTINATION_OPTIONS: u8 = 60;

const TCP_HEADER: usize = 20;
const QUIC_V2: u32 = 0x6b33_43cf;

/// An address as two numbers, high half first. IPv4 fills the top 32 bits.
pub type Address = [u64; 2];

/// An IP packet, with no pointer back into the frame.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Packet {
    pub source: Address,
    pub destination: Address,
    /// The destination port, the source port above it, and above both a one for IPv6.
    pub ends: u64,
    pub kind: Kind,
    /// Frame bytes, from the Ethernet header on.
    pub length: u32,
    pub inner: Inner,
}

/// What few policies need, and the parser fills in only for those.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Inner {
    /// The start of a UDP payload, padded with zeros.
    pub payload: [u8; PAYLOAD_SEEN],
    pub payload_length: u32,
    /// Where the IP header starts, and the TCP header.
    pub network: u16,
    pub transport: u16,
}

impl Packet {
    pub const PORT: u64 = 0xffff;
    pub const SOURCE_PORT: u64 = 0xffff << 16;
    pub const IPV6: u64 = 1 << 32;

    #[inline(always)]
    pub fn port(&self) -> u16 {
        self.ends as u16
    }

    #[inline(always)]
    pub fn source_port(&self) -> u16 {
        (self.ends >> 16) as u16
    }

    /// The flags of a TCP packet that is in one piece.
    #[inline(always)]
    pub fn tcp_flags(&self) -> Option<u8> {
        (self.kind.0 & !0xff == Kind::new(Transport::Tcp { flags: 0 }, 0).0)
            .then_some(self.kind.0 as u8)
    }

    /// Zero for IPv4 and one for IPv6.
    #[inline(always)]
    pub fn family(&self) -> usize {
        (self.ends >> 32) as usize & 1
    }
}

/// Why a frame never meets the rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unjudged {
    /// It is not IP, or it is neighbour discovery: the link needs it.
    Exempt,
    Malformed,
}

/// The headers not yet read: they start at `offset`, and the IP packet stops at `end`.
struct Rest {
    protocol: u8,
    offset: usize,
    end: usize,
    flags: u32,
    /// As in [`Packet::ends`].
    family: u64,
    /// Where the IP header starts.
    network: usize,
}

/// Fills in `packet`, which holds nothing of use after an error.
#[inline(always)]
pub fn parse<F: Frame + ?Sized>(frame: &F, packet: &mut Packet) -> Result<(), Unjudged> {
    parse_for(&|_| true, frame, packet)
}

/// [`parse`], stopping short of what no rule `uses`.
#[inline(always)]
pub fn parse_for<F: Frame + ?Sized>(
    uses: &impl Fn(Field) -> bool,
    frame: &F,
    packet: &mut Packet,
) -> Result<(), Unjudged> {
    if let Some(parsed) = plain(uses, frame, packet) {
        return parsed;
    }
    // The Ethernet header and each VLAN tag end with the type of what follows.
    let type_before =
        |offset: usize| outer(frame, offset - 2).map(|&bytes| u16::from_ne_bytes(bytes));
    let mut offset = EthHdr::LEN;
    let mut ether_type = type_before(offset)?;
    for tags in 0..=MAX_VLAN_TAGS {
        match ether_type {
            IPV4 | IPV6 => break,
            other if VLAN_TAGS.iter().all(|&tag| tag != other) => return Err(Unjudged::Exempt),
            _ if tags == MAX_VLAN_TAGS => return Err(Unjudged::Malformed),
            _ => offset += VlanHdr::LEN,
        }
        ether_type = type_before(offset)?;
    }
    if ether_type == IPV4 {
        ipv4(uses, frame, offset, packet)
    } else {
        ipv6(uses, frame, offset, packet)
    }
}

/// The commonest frame gets a path of its own, on which every offset is a constant: IPv4 with no
/// tag and no option, and not a fragment.
#[inline(always)]
fn plain<F: Frame + ?Sized>(
    uses: &impl Fn(Field) -> bool,
    frame: &F,
    packet: &mut Packet,
) -> Option<Result<(), Unjudged>> {
    let head: &[u8; 4] = header(frame, EthHdr::LEN - 2)?;
    let ip: &Ipv4Hdr = header(frame, EthHdr::LEN)?;
    let plain = u32::from_le_bytes(*head) & 0xff_ffff == 0x45_0008
        && u16::from_ne_bytes(ip.frags) & (MORE_FRAGMENTS | POSITION).to_be() == 0
        && ip.proto != kind::AH;
    if !plain {
        return None;
    }
    Some(match open_ipv4(frame, ip, EthHdr::LEN, Ipv4Hdr::LEN, packet) {
        Ok(rest) => transport(uses, frame, &rest, packet),
        Err(unjudged) => Err(unjudged),
    })
}

/// A header that comes before the addresses are known. A capture that cut it off leaves nothing
/// to judge.
#[inline(always)]
fn outer<H: Header, F: Frame + ?Sized>(frame: &F, offset: usize) -> Result<&H, Unjudged> {
    let end = offset + size_of::<H>();
    header(frame, offset).ok_or_else(|| match F::RECORDED && end <= frame.length(end) {
        true => Unjudged::Exempt,
        false => Unjudged::Malformed,
    })
}

#[inline(always)]
fn require(sound: bool) -> Result<(), Unjudged> {
    if sound { Ok(()) } else { Err(Unjudged::Malformed) }
}

/// Where the IP packet stops, given a length field that counts from `start`.
#[inline(always)]
fn measure<F: Frame + ?Sized>(
    frame: &F,
    start: usize,
    field: [u8; 2],
    packet: &mut Packet,
) -> Result<usize, Unjudged> {
    let end = start + usize::from(u16::from_be_bytes(field));
    let length = frame.length(end);
    packet.length = length as u32;
    require(end <= length)?;
    Ok(if F::RECORDED && end == start { length } else { end })
}

#[inline(always)]
fn open_ipv4<F: Frame + ?Sized>(
    frame: &F,
    ip: &Ipv4Hdr,
    offset: usize,
    size: usize,
    packet: &mut Packet,
) -> Result<Rest, Unjudged> {
    packet.source = [u64::from(u32::from_be_bytes(ip.src_addr)) << 32, 0];
    packet.destination = [u64::from(u32::from_be_bytes(ip.dst_addr)) << 32, 0];
    let end = measure(frame, offset, ip.tot_len, packet)?;
    Ok(Rest {
        protocol: ip.proto,
        offset: offset + size,
        end,
        flags: 0,
        family: 0,
        network: offset,
    })
}

#[inline(always)]
fn ipv4<F: Frame + ?Sized>(
    uses: &impl Fn(Field) -> bool,
    frame: &F,
    offset: usize,
    packet: &mut Packet,
) -> Result<(), Unjudged> {
    let ip = outer::<Ipv4Hdr, F>(frame, offset)?;
    require((0x45..=0x4f).contains(&ip.vihl))?;
    let mut rest = open_ipv4(frame, ip, offset, usize::from(ip.vihl & 0xf) * 4, packet)?;

    let fragment = u16::from_be_bytes(ip.frags);
    if fragment & (MORE_FRAGMENTS | POSITION) != 0 {
        rest.flags = Kind::FRAGMENT;
        if fragment & POSITION != 0 {
            return later_fragment(uses, &rest, fragment & POSITION, packet);
        }
    }
    if rest.protocol == kind::AH {
        require(rest.offset + 8 <= rest.end)?;
        let Some(&[next, words]) = header::<[u8; 2]>(frame, rest.offset) else {
            return cut::<F>(&rest, packet);
        };
        rest.skip_authentication(next, words);
        require(rest.protocol != kind::AH && rest.offset <= MAX_DEPTH)?;
    }
    transport(uses, frame, &rest, packet)
}

#[inline(always)]
fn ipv6<F: Frame + ?Sized>(
    uses: &impl Fn(Field) -> bool,
    frame: &F,
    offset: usize,
    packet: &mut Packet,
) -> Result<(), Unjudged> {
    let ip = outer::<Ipv6Hdr, F>(frame, offset)?;
    require(ip.vcf[0] >> 4 == 6)?;
    packet.source = halves(&ip.src_addr);
    packet.destination = halves(&ip.dst_addr);
    let offset = offset + Ipv6Hdr::LEN;
    let end = measure(frame, offset, ip.payload_len, packet)?;
    let mut rest = Rest {
        protocol: ip.next_hdr,
        offset,
        end,
        flags: 0,
        family: Packet::IPV6,
        network: offset - Ipv6Hdr::LEN,
    };

    for seen in 0..=MAX_EXTENSIONS {
        if !matches!(
            rest.protocol,
            HOP_BY_HOP | ROUTING | FRAGMENT | kind::AH | DESTINATION_OPTIONS
        ) {
            break;
        }
        require(seen < MAX_EXTENSIONS && rest.offset + 8 <= rest.end)?;
        let Some(&[next, size, high, low]) = header::<[u8; 4]>(frame, rest.offset) else {
            return cut::<F>(&rest, packet);
        };
        match rest.protocol {
            kind::AH => rest.skip_authentication(next, size),
            FRAGMENT => {
                rest.skip(next, 8);
                let (position, more) = (u16::from_be_bytes([high, low]) >> 3, low & 1 != 0);
                if position != 0 || more {
                    rest.flags |= Kind::FRAGMENT;
                }
                if position != 0 {
                    return later_fragment(uses, &rest, position, packet);
                }
            }
            _ => rest.skip(next, (usize::from(size) + 1) * 8),
        }
        require(rest.offset <= MAX_DEPTH)?;
    }
    transport(uses, frame, &rest, packet)?;

    // A router lowers the hop limit, so 255 proves that the sender is on this link.
    let first = Kind::new(Transport::Icmpv6 { message: 133 }, 0).0;
    let discovery = ip.hop_limit == 255 && (first..first + 5).contains(&packet.kind.0);
    if discovery { Err(Unjudged::Exempt) } else { Ok(()) }
}

impl Rest {
    #[inline(always)]
    fn leave_unread(&self, packet: &mut Packet) {
        (packet.ends, packet.kind) =
            (self.family, Kind::new(Transport::Opaque(self.protocol), self.flags));
    }

    #[inline(always)]
    fn skip(&mut self, next: u8, length: usize) {
        self.protocol = next;
        self.offset += length;
    }

    #[inline(always)]
    fn skip_authentication(&mut self, next: u8, words: u8) {
        self.skip(next, (usize::from(words) + 2) * 4);
        self.flags |= Kind::AUTHENTICATED;
    }
}

#[inline(always)]
pub(crate) fn halves(address: &[u8; 16]) -> Address {
    let halves: &[[u8; 8]; 2] = bytemuck::must_cast_ref(address);
    [u64::from_be_bytes(halves[0]), u64::from_be_bytes(halves[1])]
}

#[inline(always)]
fn later_fragment(
    uses: &impl Fn(Field) -> bool,
    rest: &Rest,
    position: u16,
    packet: &mut Packet,
) -> Result<(), Unjudged> {
    // Eight bytes in, a fragment would overwrite the TCP flags that were judged (RFC 1858).
    require(rest.offset <= rest.end && (rest.protocol != kind::TCP || position > 1))?;
    rest.leave_unread(packet);
    if uses(Field::Offsets) {
        packet.inner.network = rest.network as u16;
    }
    Ok(())
}

/// A header lies inside the packet but is not at hand: judge a capture on what it shows.
#[inline(always)]
fn cut<F: Frame + ?Sized>(rest: &Rest, packet: &mut Packet) -> Result<(), Unjudged> {
    rest.leave_unread(packet);
    require(F::RECORDED)
}

#[inline(always)]
fn transport<F: Frame + ?Sized>(
    uses: &impl Fn(Field) -> bool,
    frame: &F,
    rest: &Rest,
    packet: &mut Packet,
) -> Result<(), Unjudged> {
    let &Rest { protocol, offset, end, flags, family, network } = rest;
    let room = end.checked_sub(offset).ok_or(Unjudged::Malformed)?;
    let fragment = flags & Kind::FRAGMENT != 0;
    if uses(Field::Offsets) {
        (packet.inner.network, packet.inner.transport) = (network as u16, offset as u16);
    }
    let Packet { ends, kind, inner, .. } = packet;
    let mut found = |transport, ports: [u8; 4]| {
        *ends = family | u64::from(u32::from_be_bytes(ports));
        *kind = Kind::new(transport, flags);
        Ok(())
    };

    if protocol == kind::TCP {
        require(room >= TCP_HEADER)?;
        if let Some(tcp) = header::<[u8; 14]>(frame, offset) {
            let size = usize::from(tcp[12] >> 4) * 4;
            require(size >= TCP_HEADER && (size <= room || fragment))?;
            return found(Transport::Tcp { flags: tcp[13] }, [tcp[0], tcp[1], tcp[2], tcp[3]]);
        }
        require(F::RECORDED)?;
    } else if protocol == kind::UDP {
        require(room >= UdpHdr::LEN)?;
        if let Some(udp) = header::<UdpHdr>(frame, offset) {
            let size = match usize::from(u16::from_be_bytes(udp.len)) {
                0 if F::RECORDED => room,
                size => size,
            };
            require(size >= UdpHdr::LEN)?;
            require(if fragment { room >= UdpHdr::LEN + PAYLOAD_SEEN } else { size <= room })?;
            if uses(Field::Payload) {
                payload(frame, offset + UdpHdr::LEN, size - UdpHdr::LEN, inner)?;
            }
            let quic = uses(Field::Quic)
                && size >= UdpHdr::LEN + 5
                && is_quic_initial(frame, offset + UdpHdr::LEN)?;
            let transport = if quic { Transport::QuicInitial } else { Transport::Ports(kind::UDP) };
            return found(transport, [udp.src[0], udp.src[1], udp.dst[0], udp.dst[1]]);
        }
        require(F::RECORDED)?;
    } else if protocol != kind::ICMP && protocol != kind::ICMPV6 && !kind::has_ports(protocol) {
        return found(Transport::Opaque(protocol), [0; 4]);
    }

    require(room >= 4)?;
    match (protocol, header::<[u8; 4]>(frame, offset)) {
        (_, None) => cut::<F>(rest, packet),
        (kind::ICMP, Some(&[message, ..])) => found(Transport::Icmp { message }, [0; 4]),
        (kind::ICMPV6, Some(&[message, ..])) => found(Transport::Icmpv6 { message }, [0; 4]),
        (_, Some(&ports)) => found(Transport::Ports(protocol), ports),
    }
}

#[inline(always)]
fn payload<F: Frame + ?Sized>(
    frame: &F,
    offset: usize,
    length: usize,
    inner: &mut Inner,
) -> Result<(), Unjudged> {
    if length >= PAYLOAD_SEEN
        && let Some(&payload) = header(frame, offset)
    {
        (inner.payload, inner.payload_length) = (payload, PAYLOAD_SEEN as u32);
        return Ok(());
    }
    (inner.payload, inner.payload_length) = ([0; PAYLOAD_SEEN], 0);
    for index in 0..PAYLOAD_SEEN {
        if index >= opaque(length) {
            break;
        }
        let Some(&[byte]) = header::<[u8; 1]>(frame, offset + index) else {
            return require(F::RECORDED);
        };
        (*at_mut(&mut inner.payload, index), inner.payload_length) = (byte, index as u32 + 1);
    }
    Ok(())
}

#[inline(always)]
fn is_quic_initial<F: Frame + ?Sized>(frame: &F, offset: usize) -> Result<bool, Unjudged> {
    const LONG_HEADER: u8 = 0x80;
    let Some(&[first, a, b, c, d]) = header::<[u8; 5]>(frame, offset) else {
        return require(F::RECORDED).map(|()| false);
    };
    Ok(first & LONG_HEADER != 0
        && match u32::from_be_bytes([a, b, c, d]) {
            // Version zero is version negotiation, and version two renumbered the packet types.
            0 => false,
            QUIC_V2 => first & 0x30 == 0x10,
            _ => first & 0x30 == 0,
        })
}
