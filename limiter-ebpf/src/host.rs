//! The decision's view of the kernel.
#![allow(unsafe_code)]

use core::ops::Deref;

use aya_ebpf::{
    bindings::xdp_md,
    helpers::generated::{bpf_jiffies64, bpf_ktime_get_ns},
};
use limiter_common::{
    decide::{Action, Verdict},
    host::{Host, Rules},
    layout::{
        Bucket, Desk, Entry, Field, Limits, Meters, Plan, Roll, Socket, Switches, Table, Tables,
    },
    packet::Packet,
    sample::Samples,
    stake::Lane,
    term::{Schedule, Term},
    trie::Node,
    word::Word,
};

use crate::{apart, log, maps, sample, socket};

/// `FIELDS` are those that this copy of the program is built for.
#[derive(Clone, Copy)]
pub struct Kernel<const FIELDS: u32>(pub *mut xdp_md);

impl<const FIELDS: u32> Kernel<FIELDS> {
    #[inline(always)]
    fn scripted_now(&self) -> Option<u64> {
        (maps::constant(&maps::SCRIPTED) != 0).then(|| self.switches().scripted_now)
    }
}

impl<const FIELDS: u32> Rules for Kernel<FIELDS> {
    const BUILT_FOR: u32 = FIELDS;

    #[inline(always)]
    fn uses(&self, field: Field) -> bool {
        FIELDS & field as u32 != 0 && maps::uses(field)
    }

    #[inline(always)]
    fn tables(&self) -> &Tables {
        maps::TABLES.get()
    }

    #[inline(always)]
    fn node(&self, index: u32) -> Option<impl Deref<Target = Node>> {
        maps::node(index)
    }
}

impl<const FIELDS: u32> Host for Kernel<FIELDS> {
    #[inline(always)]
    fn draw(&self, plan: &mut Plan) {
        // SAFETY: the pointer comes from a reference.
        unsafe { apart::limiter_draw(plan) };
    }

    #[inline(always)]
    fn admit(&self, desk: &mut Desk, plan: &mut Plan, list: usize) -> bool {
        // SAFETY: the pointers come from references.
        unsafe { apart::limiter_admit(desk, plan, list) != 0 }
    }

    #[inline(always)]
    fn is_banned(&self, desk: &mut Desk) -> bool {
        // SAFETY: the pointer comes from a reference.
        unsafe { apart::limiter_is_banned(desk) != 0 }
    }

    #[inline(always)]
    fn watch_handshakes(&self, desk: &mut Desk) {
        // SAFETY: the pointer comes from a reference.
        unsafe { apart::limiter_watch_handshakes(desk, self.0) };
    }

    #[inline(always)]
    fn sight(&self, desk: &mut Desk) {
        // SAFETY: the pointer comes from a reference.
        unsafe { apart::limiter_sight(desk) };
    }

    #[inline(always)]
    fn stake_all(&self, desk: &mut Desk, limits: &Limits) {
        // SAFETY: the pointers come from references.
        unsafe { apart::limiter_stake_all(desk, limits) };
    }

    #[inline(always)]
    fn stake(&self, desk: &mut Desk, limits: &Limits, position: usize) {
        // SAFETY: the pointers come from references.
        unsafe { apart::limiter_stake(desk, limits, position) };
    }

    #[inline(always)]
    fn borrow(&self, desk: &mut Desk, limits: &Limits, child: usize) {
        // SAFETY: the pointers come from references.
        unsafe { apart::limiter_borrow(desk, limits, child) };
    }

    #[inline(always)]
    fn held(&self, desk: &mut Desk, lane: Lane, horizon: u64) -> u64 {
        // SAFETY: the pointers come from references.
        unsafe { apart::limiter_held(desk, lane.0, horizon) }
    }

    #[inline(always)]
    fn term(&self, seat: usize) -> Option<&Term> {
        maps::schedule(seat as u32).map(Schedule::term)
    }

    #[inline(always)]
    fn meters(&self) -> &Meters {
        maps::METERS.get()
    }

    #[inline(always)]
    fn switches(&self) -> &Switches {
        maps::SWITCHES.get()
    }

    #[inline(always)]
    fn now(&self) -> u64 {
        // SAFETY: the helper takes no arguments and cannot fail.
        self.scripted_now().unwrap_or_else(|| unsafe { bpf_ktime_get_ns() })
    }

    /// The verifier turns this call into one load, where the coarse clock's is three calls deep.
    #[inline(always)]
    fn tick(&self) -> u64 {
        // SAFETY: as above.
        self.scripted_now().unwrap_or_else(|| unsafe { bpf_jiffies64() })
    }

    #[inline(always)]
    fn bucket(&self, table: Table, key: u64) -> Option<&Bucket> {
        maps::bucket(table, key)
    }

    #[inline(always)]
    fn insert(&self, table: Table, key: u64, entry: &Entry) {
        maps::insert(table, key, entry);
    }

    #[inline(always)]
    fn bans<'a>(&'a self) -> Option<impl Fn(u32) -> Option<&'a Node>> {
        maps::bans().map(|node_at| move |index| node_at(index))
    }

    #[inline(always)]
    fn observe(&self, samples: &mut Samples, verdict: Verdict) {
        if samples.is_due(verdict.action != Action::Pass, self.tick()) {
            sample::limiter_sample(self.0, verdict.packed());
        }
    }

    #[inline(always)]
    fn announce_ban(&self, packet: &Packet) {
        log::limiter_log_ban(
            packet.source[0],
            packet.source[1],
            packet.family() as u64,
            self.now(),
        );
    }

    #[inline(always)]
    fn socket(&self, packet: &Packet) -> Socket {
        socket::of(self.0, packet)
    }

    #[inline(always)]
    fn cookie(&self, packet: &Packet) -> Option<u64> {
        socket::cookie(self.0, packet)
    }

    #[inline(always)]
    fn client(&self, roll: Roll, key: u64) -> Option<&Word> {
        maps::client(roll, key)
    }

    #[inline(always)]
    fn enrol(&self, roll: Roll, key: u64, value: u64) {
        maps::enrol(roll, key, value);
    }

    #[inline(always)]
    fn overload(&self) -> &Word {
        &maps::OVERLOAD
    }

    #[inline(always)]
    fn cell(&self, shelf: u32, index: u32) -> Option<&Word> {
        maps::cell(shelf, index)
    }
}
