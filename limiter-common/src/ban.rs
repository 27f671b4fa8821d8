//! Bans: those that an operator makes, and those that a rule starts when a key runs dry.

use core::ops::Deref;

use crate::{
    host::Host,
    layout::{Claim, Desk, Entry, Rule, Table},
    opaque::at,
    packet::Packet,
    trie::{self, Node},
};

/// When the manual ban on a packet's source ends, or zero.
///
/// The bans are a trie that user space replaces whole, so no flood can evict one. Its roots are the
/// first two nodes, and each value is the index of a node that holds a [`deadline`].
#[inline(always)]
pub fn manual<N: Deref<Target = Node>>(node_at: impl Fn(u32) -> Option<N>, packet: &Packet) -> u64 {
    match trie::find(packet.family() as u32, &packet.source, &node_at) {
        0 => 0,
        index => node_at(index).map_or(0, |node| bytemuck::must_cast::<Node, [u64; 2]>(*node)[0]),
    }
}

#[inline(always)]
pub fn is_manual(host: &impl Host, desk: &mut Desk) -> bool {
    host.bans().map_or(0, |bans| manual(bans, &desk.packet)) > desk.now(host, 0)
}

pub fn deadline(until: u64) -> Node {
    bytemuck::must_cast([until, 0])
}

/// When the ban that a rule has put on this key ends, if one is running.
#[inline(always)]
pub fn running(host: &impl Host, claim: &Claim) -> Option<u64> {
    let ban = host.bucket(Table::Offenders, Rule::ban_key(claim.key))?;
    Some(ban.word.load()).filter(|&until| until > claim.now)
}

/// Charges a packet to its key's own count, and tells whether that has run dry.
///
/// The bucket itself may have inherited a stranger's debt from its cell, which must never earn a
/// ban. A key that has no entry has no count of its own.
#[inline(always)]
pub fn count(host: &impl Host, claim: &Claim) -> bool {
    host.bucket(Table::Sources, claim.key)
        .is_some_and(|bucket| claim.charge.pay(&bucket.own).is_err_and(|short| short.0 > 0))
}

#[inline(always)]
pub fn start(host: &impl Host, desk: &mut Desk, rule: &Rule, position: usize) {
    let claim = at(&desk.claims, position);
    let (key, until) = (Rule::ban_key(claim.key), claim.now.wrapping_add(rule.ban));
    match host.bucket(Table::Offenders, key) {
        None => {
            let who = rule.who(&desk.packet);
            desk.entry = Entry { word: until, who, rule: rule.id, ..Entry::default() };
            host.insert(Table::Offenders, key, &desk.entry);
        }
        Some(ban) => {
            // Another CPU may have just started one, which this must not extend.
            let ended = ban.word.load();
            if ended > claim.now || ban.word.swap(ended, until).is_err() {
                return;
            }
        }
    }
    host.announce_ban(&desk.packet);
}
