//! Which clients the host knows: those listed, those that completed a TCP handshake, and those
//! that kept sending while there was room.
//!
//! Nothing is learned during overload, so a flood over the limit can neither become known nor evict
//! those who are.

use crate::{
    classify::address_row,
    host::Host,
    kind::{ACK, RST, SYN},
    layout::{Desk, Field, KNOWN_ROOT, Roll, Socket},
    packet::Packet,
};

const SECOND: u64 = 1_000_000_000;
/// A client is forgotten this long after it was last seen.
pub const MEMORY_NS: u64 = 86_400 * SECOND;
/// The host is overloaded for this long after a limit with a reserve refuses a packet.
const OVERLOAD_NS: u64 = 2 * SECOND;
/// A client is known after this many sightings, each from a second to ten minutes after the last.
const SIGHTINGS: u64 = 3;
const SHORTEST_GAP_NS: u64 = SECOND;
const LONGEST_GAP_NS: u64 = 600 * SECOND;

/// An IPv6 /64, or an IPv4 address behind a prefix that no IPv6 source has.
#[inline(always)]
pub fn key(packet: &Packet) -> u64 {
    if packet.family() == 1 { packet.source[0] } else { 0xff << 56 | packet.source[0] >> 32 }
}

#[inline(always)]
pub fn is_known(host: &impl Host, packet: &Packet, now: u64) -> bool {
    is_listed(host, packet) || host.uses(Field::Learning) && is_learned(host, packet, now)
}

/// A reserve that is only in shadow changes no ban.
#[inline(always)]
pub fn is_pardoned(host: &impl Host, packet: &Packet, now: u64) -> bool {
    is_listed(host, packet) || host.uses(Field::Pardon) && is_learned(host, packet, now)
}

#[inline(always)]
fn is_listed(host: &impl Host, packet: &Packet) -> bool {
    host.uses(Field::Listed) && address_row(host, KNOWN_ROOT, packet, &packet.source) != 0
}

#[inline(always)]
fn is_learned(host: &impl Host, packet: &Packet, now: u64) -> bool {
    host.client(Roll::Known, key(packet))
        .is_some_and(|seen| now < seen.load().wrapping_add(MEMORY_NS))
}

/// Written ten times a second at most, so that CPUs under a flood share the word only to read it.
#[inline(always)]
pub fn note_overload(host: &impl Host, now: u64) {
    let until = now.wrapping_add(OVERLOAD_NS);
    if host.overload().load() < until.wrapping_sub(SECOND / 10) {
        host.overload().store(until);
    }
}

/// Learns from any TCP packet that belongs to an established connection.
#[inline(always)]
pub fn watch_handshakes(host: &impl Host, desk: &mut Desk) {
    if desk.packet.tcp_flags().is_some_and(|flags| flags & (SYN | RST | ACK) == ACK)
        && let Some(now) = stranger_in_calm(host, desk)
        && host.socket(&desk.packet) == Socket::Established
    {
        remember(host, desk, now);
    }
}

/// Learns from a packet that a limit with a reserve has passed.
#[inline(always)]
pub fn sight(host: &impl Host, desk: &mut Desk) {
    let Some(now) = stranger_in_calm(host, desk) else { return };
    // The count is kept in the time's two lowest bits.
    let (key, time) = (key(&desk.packet), now & !3);
    let Some(candidate) = host.client(Roll::Candidates, key) else {
        if desk.may_insert(now) {
            host.enrol(Roll::Candidates, key, time | 1);
        }
        return;
    };
    let last = candidate.load();
    let gap = time.saturating_sub(last & !3);
    if gap >= SHORTEST_GAP_NS {
        let sightings = if gap > LONGEST_GAP_NS { 1 } else { (last & 3) + 1 };
        if sightings >= SIGHTINGS {
            remember(host, desk, now);
        } else {
            candidate.store(time | sightings);
        }
    }
}

/// The time, if there is anything to learn. A client that is known already is kept so.
#[inline(always)]
fn stranger_in_calm(host: &impl Host, desk: &mut Desk) -> Option<u64> {
    let now = desk.now(host, 0);
    if let Some(seen) = host.client(Roll::Known, key(&desk.packet)) {
        match now.saturating_sub(seen.load()) {
            ..LONGEST_GAP_NS => return None,
            LONGEST_GAP_NS..MEMORY_NS => {
                seen.store(now);
                return None;
            }
            _ => {}
        }
    }
    (now >= host.overload().load()).then_some(now)
}

#[inline(always)]
fn remember(host: &impl Host, desk: &mut Desk, now: u64) {
    let key = key(&desk.packet);
    match host.client(Roll::Known, key) {
        Some(seen) => seen.store(now),
        None if desk.may_insert(now) => host.enrol(Roll::Known, key, now),
        None => {}
    }
}
