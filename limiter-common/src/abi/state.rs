//! The pinned buckets, bans and switches, which outlive both the program and the daemon.

use bitflags::bitflags;
use bytemuck::{Pod, Zeroable};

use super::{Atomic64, FlowKey, RuleSet};

/// The LRU hash maps that hold [`Entry`]s under the hash of a flow key. They are separate maps so that
/// a flood of sources evicts no port's bucket and no ban.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    /// The buckets whose keys include a source address.
    Sources,
    /// All other buckets.
    Services,
    /// The keys that rules have banned. An entry's `tat` is the time at which its ban ends.
    Offenders,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Sources, Self::Services, Self::Offenders];
}

/// The LRU hash maps from a client to the time at which it was last seen. They are separate maps so
/// that newcomers evict no known client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientTable {
    Known,
    /// The clients that have not yet been seen often enough to be known.
    Candidates,
}

/// The value in a [`Table`]: one key's bucket.
///
/// A TAT is GCRA's theoretical arrival time, which [`Meter`](super::Meter) explains.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    /// The bucket's TAT, or [`UNSET`].
    pub tat: u64,
    /// The TAT that the entry copied from its cell when it was new.
    pub inherited_tat: u64,
    /// The TAT that the bucket would have if it had started full. Only a limit that bans keeps this.
    pub own_tat: u64,
    /// The map's key is only a hash, so this tells user space whose bucket it is.
    pub flow_key: FlowKey,
    /// The [`Rule::id`](super::Rule::id) of the limit.
    pub rule: u32,
    pub _reserved: u32,
}

/// The first fields of an [`Entry`] in a live map, where all CPUs share them.
#[derive(Debug, Default)]
#[repr(C)]
pub struct SharedEntry {
    pub tat: Atomic64,
    pub inherited_tat: Atomic64,
    pub own_tat: Atomic64,
}

/// The TAT of a new entry, until some CPU has copied the cell's TAT into it.
pub const UNSET: u64 = 0;

/// One bit for each TCP port and then one for each UDP port. A set bit means that a socket on that
/// port is bound to a device above a guarded interface, where XDP's socket lookup cannot see it.
pub type DeviceBoundPorts = [u64; (2 << 16) / 64];

/// The most interfaces that one policy can redirect to.
pub const MAX_REDIRECT_TARGETS: usize = 8;

/// The settings that user space can change under a running program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Switches {
    /// This changes whenever `muted` does, and so invalidates every CPU's cache of matched rules.
    pub epoch: u64,
    /// The reasons to drop nothing at all.
    pub off: Bypass,
    /// This is not zero while there are manual bans.
    pub banning: u64,
    /// The time at which an unconfirmed policy stops dropping.
    pub deadline: u64,
    /// This is not zero if there is a confirmed policy to roll back to. Only user space reads it.
    pub fallback: u64,
    /// The time, for a program that a test has loaded with a clock of its own.
    pub scripted_now: u64,
    /// The rules that are in shadow or disabled. They count what they would drop, and drop nothing.
    pub muted: RuleSet,
    /// The muted rules that an operator has disabled. Only user space reads this.
    pub disabled: RuleSet,
    pub redirect_targets: [RedirectTarget; MAX_REDIRECT_TARGETS],
}

/// The reasons for a program to pass every packet. It still counts what it would drop.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bypass(u64);

bitflags! {
    impl Bypass: u64 {
        /// The daemon runs with `--shadow`.
        const SHADOW = 1 << 0;
        /// An operator has run `limiter disable`.
        const DISABLED = 1 << 1;
        /// The policy awaits confirmation. This is a reason only from [`Switches::deadline`] on.
        const UNCONFIRMED = 1 << 2;
    }
}

impl Switches {
    /// Returns whether all dropping is off. It reads the clock only for an unconfirmed policy.
    #[inline(always)]
    pub fn are_off(&self, now: impl FnOnce() -> u64) -> bool {
        !self.off.is_empty() && (self.off != Bypass::UNCONFIRMED || now() >= self.deadline)
    }
}

/// An interface that packets are redirected to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RedirectTarget {
    /// The interface's index.
    pub interface: u32,
    /// This is not zero while there is no such interface.
    pub gone: u32,
    pub mac: [u8; 6],
    pub _padding: u16,
}
