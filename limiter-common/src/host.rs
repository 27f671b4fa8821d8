//! What the decision needs from wherever it runs.

use core::ops::Deref;

use crate::{
    admit::admit,
    ban,
    classify::draw,
    decide::Verdict,
    known,
    layout::{
        Bucket, Desk, Entry, Field, Limits, Meters, Plan, Roll, Socket, Switches, Table, Tables,
    },
    packet::Packet,
    sample::Samples,
    stake::{self, Lane},
    term::Term,
    trie::Node,
    word::Word,
};

/// A loaded policy: enough to tell which rules a packet meets.
pub trait Rules {
    /// The fields for which `uses` can be true at all.
    const BUILT_FOR: u32 = u32::MAX;

    fn uses(&self, field: Field) -> bool;
    fn tables(&self) -> &Tables;
    fn node(&self, index: u32) -> Option<impl Deref<Target = Node>>;
}

/// A loaded policy with its buckets and a clock.
pub trait Host: Rules + Sized {
    /// [`draw`]. This and the next few are here so that the XDP program can call them as functions,
    /// which the verifier walks only once, and whose stack frames do not add up.
    #[inline]
    fn draw(&self, plan: &mut Plan) {
        draw(self, &self.switches().muted, plan);
    }

    /// [`admit`].
    #[inline]
    fn admit(&self, desk: &mut Desk, plan: &mut Plan, list: usize) -> bool {
        admit(self, desk, plan, list)
    }

    /// [`ban::is_manual`].
    #[inline]
    fn is_banned(&self, desk: &mut Desk) -> bool {
        ban::is_manual(self, desk)
    }

    /// [`known::watch_handshakes`].
    #[inline]
    fn watch_handshakes(&self, desk: &mut Desk) {
        known::watch_handshakes(self, desk);
    }

    /// [`known::sight`].
    #[inline]
    fn sight(&self, desk: &mut Desk) {
        known::sight(self, desk);
    }

    /// [`stake::stake_all`].
    #[inline]
    fn stake_all(&self, desk: &mut Desk, limits: &Limits) {
        stake::stake_all(self, desk, limits);
    }

    /// [`stake::stake`].
    #[inline]
    fn stake(&self, desk: &mut Desk, limits: &Limits, position: usize) {
        stake::stake(self, desk, limits, position);
    }

    /// [`stake::borrow`].
    #[inline]
    fn borrow(&self, desk: &mut Desk, limits: &Limits, child: usize) {
        stake::borrow(self, desk, limits, child);
    }

    /// [`stake::held`].
    #[inline]
    fn held(&self, desk: &mut Desk, lane: Lane, horizon: u64) -> u64 {
        stake::held(self, desk, lane, horizon)
    }

    fn meters(&self) -> &Meters;

    /// For a limit that is [`SCHEDULED`](crate::layout::Rule::SCHEDULED).
    fn term(&self, seat: usize) -> Option<&Term>;

    fn switches(&self) -> &Switches;

    /// Monotonic nanoseconds.
    fn now(&self) -> u64;

    /// A number that changes every few milliseconds, and costs next to nothing to read.
    fn tick(&self) -> u64;

    fn bucket(&self, table: Table, key: u64) -> Option<&Bucket>;

    /// Adds an entry unless the key has one. It may evict any other, and it may fail.
    fn insert(&self, table: Table, key: u64, entry: &Entry);

    /// The nodes of the manual bans' trie, by index.
    fn bans<'a>(&'a self) -> Option<impl Fn(u32) -> Option<&'a Node>>;

    /// Whether one thread has the buckets to itself, and so need not swap.
    #[inline(always)]
    fn is_alone(&self) -> bool {
        false
    }

    /// Hears of each verdict, once it has been counted.
    fn observe(&self, _samples: &mut Samples, _verdict: Verdict) {}

    /// Hears of each ban that a rule starts.
    fn announce_ban(&self, _packet: &Packet) {}

    fn socket(&self, packet: &Packet) -> Socket;

    /// The cookie that a SYN's listener would accept, with the MSS in the upper half.
    fn cookie(&self, packet: &Packet) -> Option<u64>;

    fn client(&self, roll: Roll, key: u64) -> Option<&Word>;

    /// As [`insert`](Self::insert).
    fn enrol(&self, roll: Roll, key: u64, value: u64);

    /// The time until which the host counts as overloaded.
    fn overload(&self) -> &Word;

    fn cell(&self, shelf: u32, index: u32) -> Option<&Word>;
}
