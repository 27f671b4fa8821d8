//! The SYN-ACK that challenges a SYN, from its IP header on.

use crate::{
    kind::{ACK, SYN, TCP},
    packet::Packet,
};

/// IPv6, TCP and one option. An IPv4 answer is the last 44 bytes of it.
pub const LONGEST: usize = 64;
const SEGMENT: usize = 24;
const HOP_LIMIT: u32 = 64;

/// Fills `out`, and returns where in it the answer starts. `cookie` has the MSS in its upper half.
///
/// The answer offers no window scaling, since only the server's own stack knows the scale that
/// it will use.
#[inline(always)]
pub fn syn_ack(syn: &Packet, sequence: u32, cookie: u64, out: &mut [u32; LONGEST / 4]) -> usize {
    let ([to_high, to_low], [from_high, from_low]) = (syn.source, syn.destination);
    let addresses =
        [from_high, from_low, to_high, to_low].map(|half| (half >> 32) + (half & 0xffff_ffff));
    let addresses = addresses[0] + addresses[1] + addresses[2] + addresses[3];

    out[10] = (syn.ends as u32).rotate_left(16);
    out[11] = cookie as u32;
    out[12] = sequence.wrapping_add(1);
    out[13] = (SEGMENT as u32 / 4) << 28 | u32::from(SYN | ACK) << 16 | 0xffff;
    out[15] = 0x0204 << 16 | u32::from((cookie >> 32) as u16);
    let words = u64::from(out[10])
        + u64::from(out[11])
        + u64::from(out[12])
        + u64::from(out[13])
        + u64::from(out[15]);
    out[14] = checksum(addresses + u64::from(TCP) + SEGMENT as u64 + words) << 16;

    let start = if syn.family() == 1 {
        (out[0], out[1]) = (6 << 28, (SEGMENT as u32) << 16 | u32::from(TCP) << 8 | HOP_LIMIT);
        for (index, half) in [from_high, from_low, to_high, to_low].into_iter().enumerate() {
            (out[2 + 2 * index], out[3 + 2 * index]) = ((half >> 32) as u32, half as u32);
        }
        0
    } else {
        const DO_NOT_FRAGMENT: u32 = 0x4000;
        (out[5], out[6], out[7]) = (
            0x4500 << 16 | (20 + SEGMENT as u32),
            DO_NOT_FRAGMENT,
            HOP_LIMIT << 24 | u32::from(TCP) << 16,
        );
        out[7] |= checksum(addresses + u64::from(out[5]) + u64::from(out[6]) + u64::from(out[7]));
        (out[8], out[9]) = ((from_high >> 32) as u32, (to_high >> 32) as u32);
        20
    };
    out.iter_mut().for_each(|word| *word = word.to_be());
    start
}

/// The Internet checksum of words that add up to `sum`, which is under 2^40.
#[inline(always)]
fn checksum(sum: u64) -> u32 {
    let fold = |sum: u64| (sum >> 16) + (sum & 0xffff);
    u32::from(!(fold(fold(fold(sum))) as u16))
}
