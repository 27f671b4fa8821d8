//! Turns a refused packet into the answer to it: a SYN cookie, a reset or an ICMP error.
//!
//! The Ethernet header and its tags stay, with the addresses swapped.

use bytemuck::{Pod, Zeroable, must_cast_slice, must_cast_slice_mut};

use crate::{
    edit::{Edit, checksum},
    kind::{ACK, FIN, ICMP, ICMPV6, Kind, RST, SYN, TCP, Transport},
    opaque::opaque,
    packet::{Address, Packet},
};

/// The most that an ICMP error quotes. A packet with longer headers gets none.
pub const LONGEST_QUOTE: usize = 128;
/// What it quotes past those headers: enough for the sender to find its socket, and no more.
const QUOTED_PAYLOAD: usize = 8;
/// Some drivers send shorter frames as they are.
const SHORTEST_FRAME: usize = 60;
const HOP_LIMIT: u32 = 64;
const IPV4_HEADER: usize = 20;
const IPV6_HEADER: usize = 40;

/// Room to write an answer in. Its words are in the wire's byte order.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Draft {
    /// Two addresses, and room for the tags and the type.
    link: [[u8; 6]; 4],
    ip: [u32; IPV6_HEADER / 4],
    body: [u32; 2 + LONGEST_QUOTE / 4],
    _padding: [u32; 14],
}

impl Packet {
    /// Whether one host sent this to one host. Everybody would answer a broadcast, and everybody
    /// would hear the answer to a packet that claims to come from one.
    #[inline(always)]
    pub fn is_unicast(&self) -> bool {
        let is_host = |[high, _]: Address| match self.family() {
            0 => high >> 56 != 0 && high >> 56 != 127 && high >> 56 < 224,
            _ => high != 0 && high >> 56 != 0xff,
        };
        is_host(self.source) && is_host(self.destination)
    }

    /// Whether it may be rejected. Two hosts that answered each other's errors would never stop.
    #[inline(always)]
    pub fn is_answerable(&self) -> bool {
        const ECHO_REQUESTS: [u8; 2] = [8, 128];
        let asks = match self.kind.transport() {
            Some(Transport::Tcp { flags }) => flags & RST == 0,
            Some(Transport::Icmp { message }) => message == ECHO_REQUESTS[0],
            Some(Transport::Icmpv6 { message }) => message == ECHO_REQUESTS[1],
            // This may be a later fragment.
            Some(Transport::Opaque(_)) => !self.kind.has(Kind::FRAGMENT),
            _ => true,
        };
        asks && self.is_unicast()
    }
}

impl Draft {
    /// [`Packet::is_answerable`], and what only the frame can tell.
    #[inline(always)]
    pub fn may_reject(&mut self, frame: &impl Edit, packet: &Packet) -> bool {
        let quote = headers(packet) + QUOTED_PAYLOAD;
        packet.is_answerable()
            && frame.load(0, self.link.as_flattened_mut())
            && (self.link[0][0] | self.link[1][0]) & 1 == 0
            && (packet.tcp_flags().is_some()
                || quote <= self.ip_length(frame, packet).min(LONGEST_QUOTE))
    }

    /// A reset for TCP in one piece, and "administratively prohibited" for all else.
    #[inline(always)]
    pub fn reject(&mut self, frame: &mut impl Edit, packet: &Packet) -> bool {
        match packet.tcp_flags() {
            Some(flags) => self.reset(frame, packet, flags),
            None => self.prohibit(frame, packet),
        }
    }

    /// `cookie` has the MSS in its upper half. The answer offers no window scaling, since only the
    /// server's own stack knows the scale that it will use.
    #[inline(always)]
    pub fn challenge(&mut self, frame: &mut impl Edit, syn: &Packet, cookie: u64) -> bool {
        if !frame.load(syn.inner.transport.into(), must_cast_slice_mut(&mut self.body[..2])) {
            return false;
        }
        let numbers = [cookie as u32, u32::from_be(self.body[1]).wrapping_add(1)];
        self.body[5] = (0x0204 << 16 | u32::from((cookie >> 32) as u16)).to_be();
        self.segment::<6>(frame, syn, numbers, SYN | ACK, u16::MAX)
    }

    /// With the numbers that make the sender believe it (RFC 9293, 3.10.7.1).
    #[inline(always)]
    fn reset(&mut self, frame: &mut impl Edit, packet: &Packet, flags: u8) -> bool {
        if !frame.load(packet.inner.transport.into(), must_cast_slice_mut(&mut self.body[..4])) {
            return false;
        }
        let (numbers, flags) = if flags & ACK != 0 {
            ([u32::from_be(self.body[2]), 0], RST)
        } else {
            let segment = self.ip_length(frame, packet).wrapping_sub(headers(packet)) as u32;
            let data = segment.wrapping_sub((u32::from_be(self.body[3]) >> 28) * 4);
            let controls = u32::from(flags & SYN != 0) + u32::from(flags & FIN != 0);
            ([0, u32::from_be(self.body[1]).wrapping_add(data).wrapping_add(controls)], RST | ACK)
        };
        self.segment::<5>(frame, packet, numbers, flags, 0)
    }

    /// Any options are in place already.
    #[inline(always)]
    fn segment<const WORDS: usize>(
        &mut self,
        frame: &mut impl Edit,
        packet: &Packet,
        [sequence, acknowledged]: [u32; 2],
        flags: u8,
        window: u16,
    ) -> bool {
        let words = &mut self.body[..WORDS];
        words[0] = (packet.ends as u32).rotate_left(16).to_be();
        (words[1], words[2], words[4]) = (sequence.to_be(), acknowledged.to_be(), 0);
        words[3] = ((WORDS as u32) << 28 | u32::from(flags) << 16 | u32::from(window)).to_be();
        words[4] = (checksum(pseudo_header(packet, TCP, 4 * WORDS) + sum(words)) << 16).to_be();
        self.send(frame, packet, TCP, 4 * WORDS)
    }

    #[inline(always)]
    fn prohibit(&mut self, frame: &mut impl Edit, packet: &Packet) -> bool {
        // Spelled so that the verifier sees a size that is neither zero nor too large.
        let quoted = opaque(headers(packet) + QUOTED_PAYLOAD - 1) % LONGEST_QUOTE + 1;
        self.body = Zeroable::zeroed();
        let quote: &mut [u8] = must_cast_slice_mut(&mut self.body[2..]);
        if !frame.load(packet.inner.network.into(), &mut quote[..quoted]) {
            return false;
        }
        let length = 8 + quoted;
        let (protocol, type_and_code, covered) = match packet.family() {
            0 => (ICMP, 3 << 24 | 13 << 16, 0),
            _ => (ICMPV6, 1 << 24 | 1 << 16, pseudo_header(packet, ICMPV6, length)),
        };
        let sum = covered + u64::from(type_and_code) + sum(&self.body);
        self.body[0] = (type_and_code | checksum(sum)).to_be();
        self.send(frame, packet, protocol, length)
    }

    /// What the IP header claims, itself included.
    #[inline(always)]
    fn ip_length(&mut self, frame: &impl Edit, packet: &Packet) -> usize {
        match frame.load(packet.inner.network.into(), must_cast_slice_mut(&mut self.ip[..2])) {
            false => 0,
            true if packet.family() == 0 => u32::from_be(self.ip[0]) as usize & 0xffff,
            true => IPV6_HEADER + (u32::from_be(self.ip[1]) >> 16) as usize,
        }
    }

    /// Puts `length` bytes of the body in the packet's place, addressed to where it came from.
    #[inline(always)]
    fn send(
        &mut self,
        frame: &mut impl Edit,
        packet: &Packet,
        protocol: u8,
        length: usize,
    ) -> bool {
        let (ip, network) = (&mut self.ip, usize::from(packet.inner.network));
        let ([to, to_low], [from, from_low]) = (packet.source, packet.destination);
        let header = if packet.family() == 0 {
            const DO_NOT_FRAGMENT: u32 = 0x4000;
            ip[0] = (0x4500 << 16 | (IPV4_HEADER + length) as u32).to_be();
            ip[1] = DO_NOT_FRAGMENT.to_be();
            ip[2] = (HOP_LIMIT << 24 | u32::from(protocol) << 16).to_be();
            (ip[3], ip[4]) = (((from >> 32) as u32).to_be(), ((to >> 32) as u32).to_be());
            ip[2] |= checksum(sum(&ip[..IPV4_HEADER / 4])).to_be();
            IPV4_HEADER
        } else {
            ip[0] = (6_u32 << 28).to_be();
            ip[1] = ((length as u32) << 16 | u32::from(protocol) << 8 | HOP_LIMIT).to_be();
            for (index, half) in [from, from_low, to, to_low].into_iter().enumerate() {
                ip[2 + 2 * index] = ((half >> 32) as u32).to_be();
                ip[3 + 2 * index] = (half as u32).to_be();
            }
            IPV6_HEADER
        };
        // Each header is stored with the rest of its room, which the next then covers.
        frame.load(0, self.link.as_flattened_mut())
            && frame.load(0, &mut self.link[1])
            && frame.load(6, &mut self.link[0])
            && frame.resize((network + header + length).max(SHORTEST_FRAME))
            && frame.store(0, self.link.as_flattened())
            && frame.store(network, must_cast_slice(&self.ip))
            && frame.store(network + header, &must_cast_slice(&self.body)[..length])
    }
}

/// The length of the IP header with its options and extensions.
#[inline(always)]
fn headers(packet: &Packet) -> usize {
    usize::from(packet.inner.transport.wrapping_sub(packet.inner.network))
}

#[inline(always)]
fn sum(words: &[u32]) -> u64 {
    words.iter().map(|&word| u64::from(u32::from_be(word))).sum()
}

/// The sum of what a transport's checksum covers of the IP header, in either direction.
#[inline(always)]
fn pseudo_header(packet: &Packet, protocol: u8, length: usize) -> u64 {
    let fold = |[high, low]: Address| {
        (high >> 32) + (high & 0xffff_ffff) + (low >> 32) + (low & 0xffff_ffff)
    };
    fold(packet.source) + fold(packet.destination) + u64::from(protocol) + length as u64
}
