//! What the maps hold. Pinned maps outlive the binary, so any change here needs a new [`VERSION`].

use bytemuck::{Pod, Zeroable};

use crate::{
    answer::Draft,
    bucket::{Charge, Meter},
    kind::Kind,
    outcome::{Exit, MAX_EXITS, Outcomes, Treatment},
    packet::{Address, PAYLOAD_SEEN, Packet},
    sample::Samples,
    word::Word,
};

pub const VERSION: u32 = 1;

pub const MAX_RULES: usize = 1024;
/// Words in the widest set of rules.
pub const MAX_WORDS: usize = MAX_RULES / 64;
/// The most limits that one packet may match.
pub const MAX_LIMITS: usize = 8;
/// Places for rules' counters, and as many for their cells: the old policy's and the new one's, during a reload.
pub const SLOTS: usize = 2 * MAX_RULES;
/// Words in all the distinct sets of rules together.
pub const ROW_WORDS: usize = 1 << 17;
/// Each CPU keeps two to the power of this many plans.
pub const PLAN_BITS: u32 = 7;

/// What a policy may leave unasked. The loader fixes those in use as a constant, and the verifier
/// removes the code for the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Field {
    From = 1,
    To = 2,
    SourcePort = 4,
    Length = 8,
    Quic = 16,
    /// A limit counts bytes.
    Size = 32,
    /// A limit bans.
    Ban = 64,
    Payload = 128,
    /// Headers are gone back to: to look a socket up, to answer or to mark.
    Offsets = 256,
    /// Rules depend on a packet's [`Standing`].
    Standing = 512,
    /// Clients become known.
    Learning = 1024,
    /// Some are listed as known.
    Listed = 2048,
    Challenge = 4096,
    /// A reserve is enforced, so clients that have become known are spared bans.
    Pardon = 8192,
    /// Some limit is more than a plain token bucket.
    Stake = 1 << 14,
    /// Some limit's rate is leased, so what it admits is counted.
    Lease = 1 << 15,
    Reject = 1 << 16,
    Mark = 1 << 17,
    Redirect = 1 << 18,
}

impl Field {
    // The verifier removes dead branches, but not the tests that lead to them, nor what they cost
    // the live code in registers. So the program is compiled for each of these sets, too.
    pub const COMMON: u32 = Self::From as u32;
    /// All that needs neither sockets nor payloads.
    pub const HEADERS: u32 = (Self::Payload as u32 - 1) | Self::Stake as u32 | Self::Lease as u32;
}

/// A set of rules, one bit each: allows first, then denies, then limits from narrow to wide.
pub type RuleSet = [u64; MAX_WORDS];

/// The compiled policy. Each field's table gives the *row*, an offset in `rows`, of the rules
/// that accept that value. Row zero is empty.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Tables {
    /// Words in a row.
    pub words: u32,
    pub _reserved: [u32; 15],
    pub allows: RuleSet,
    /// The allows and the denies.
    pub filters: RuleSet,
    /// By [`seat`].
    pub rules: [Rule; MAX_RULES],
    pub kinds: [u32; Kind::COUNT],
    pub ports: [u32; 1 << 16],
    pub source_ports: [u32; 1 << 16],
    pub lengths: [u32; 1 << 16],
    /// By [`Standing::index`].
    pub standings: [u32; 8],
    pub rows: [u64; ROW_WORDS],
    /// By slot.
    pub treatments: [Treatment; SLOTS],
}

/// The roots in the array of trie nodes: IPv4 here, and IPv6 in the node after.
pub const FROM_ROOT: u32 = 0;
pub const TO_ROOT: u32 = 2;
pub const KNOWN_ROOT: u32 = 4;
/// Here there is one for each length of payload.
pub const PAYLOAD_ROOT: u32 = 6;
pub const ROOTS: usize = PAYLOAD_ROOT as usize + PAYLOAD_SEEN + 1;

// Bits above a row's offset, set where some rule in it depends on a costly lookup. A packet is
// spared each lookup unless all its rows so far ask for it.
pub const ASKS_SOCKET: u32 = ROW_WORDS as u32;
pub const ASKS_KNOWN: u32 = ASKS_SOCKET << 1;
/// For any field past the kind and the port.
pub const ASKS_MORE: u32 = ASKS_KNOWN << 1;

/// The local socket that a packet would reach.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Socket {
    /// One that takes packets from anybody. Also the answer where none was sought.
    #[default]
    Open,
    None,
    Connected,
    /// Connected, by a TCP handshake that proves the peer's address.
    Established,
}

/// How a packet stands with this host, which the packet itself cannot tell.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub socket: Socket,
    pub known: bool,
}

impl Standing {
    #[inline(always)]
    pub fn index(self) -> usize {
        self.socket as usize | usize::from(self.known) << 2
    }
}

/// LRU maps from a client to a time. They are apart so that newcomers evict nobody who is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Roll {
    Known,
    Candidates,
}

/// Where the rule with the lowest bit of `bits`, in this word of a set, sits in the tables.
///
/// BPF cannot count zeros. A de Bruijn product tells the 64 bits apart just as well, and the
/// tables are stored in its order.
#[inline(always)]
pub fn seat(word: usize, bits: u64) -> usize {
    let lowest = bits & bits.wrapping_neg();
    word * 64 + (lowest.wrapping_mul(0x03f7_9d71_b4cb_0a89) >> 58) as usize
}

/// By [`seat`]. Kept apart from the tables because it changes while the program runs.
pub type Meters = [Meter; MAX_RULES];

#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Rule {
    /// The bits of a packet that pick its bucket, for IPv4 and for IPv6.
    pub masks: [Who; 2],
    /// Secret and odd. It keys the hash, and keeps this rule's buckets apart from all others'.
    pub salt: u64,
    /// Never reused.
    pub id: u32,
    /// Where its counters are.
    pub slot: u32,
    /// Where its cells are. A rule whose key changes keeps its slot and moves to another shelf.
    pub shelf: u32,
    /// One less than the number of cells, which is a power of two.
    pub cell_mask: u32,
    pub flags: u32,
    pub _padding: u32,
    /// How long a key that runs dry is banned, in nanoseconds. Zero for not at all.
    pub ban: u64,
    pub _reserved: u64,
}

impl Rule {
    /// Counts bytes, not packets.
    pub const BYTES: u32 = 1;
    /// Its burst is too small for the coarse clock.
    pub const FINE_CLOCK: u32 = 2;
    /// Its buckets live in [`Table::Sources`].
    pub const BY_SOURCE: u32 = 4;
    /// Its key reaches past the first half of the source address and the ports.
    pub const WIDE: u32 = 8;
    /// Its key is one port, which is its cell's index, so no two keys share a cell.
    pub const OWN_CELLS: u32 = 16;
    /// A SYN that it refuses is answered with a cookie.
    pub const CHALLENGES: u32 = 32;
    /// It limits those answers, and nothing else.
    pub const ANSWERS: u32 = 64;
    /// It is a limit with a reserve, or the unreserved part of one.
    pub const RESERVES: u32 = 128;
    /// It is a part of another rule, whose counters it shares.
    pub const PART: u32 = 256;
    /// It matches only SYNs.
    pub const SYNS: u32 = 512;
    /// It is more than a plain token bucket: see [`stake`](crate::stake).
    pub const STAKED: u32 = 1 << 10;
    /// Its meter is in a [`Schedule`](crate::term::Schedule).
    pub const SCHEDULED: u32 = 1 << 11;
    /// It borrows from a parent.
    pub const CHILD: u32 = 1 << 12;
    /// What it has no room for passes, marked.
    pub const MARKS: u32 = 1 << 13;

    #[inline(always)]
    pub fn is(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }
}

/// Whose bucket: a packet's addresses and ports under a rule's masks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub struct Who {
    pub source: Address,
    pub destination: Address,
    /// As [`Packet::ends`].
    pub ends: u64,
}

/// The LRU hash maps. They are apart so that a flood of sources evicts no port and no ban.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Sources,
    Services,
    /// The keys that rules have banned. An entry's `word` is the time at which its ban ends.
    Offenders,
}

impl Table {
    pub const ALL: [Self; 3] = [Self::Sources, Self::Services, Self::Offenders];
}

/// The start of an [`Entry`] in a live map, which all CPUs share.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Bucket {
    pub word: Word,
    pub inherited: Word,
    pub own: Word,
}

/// A word that has yet to be copied from the key's cell.
pub const UNSET: u64 = 0;

/// A [`Table`]'s value. The key is a hash, so this says whose the bucket is.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Entry {
    pub word: u64,
    /// What `word` started as.
    pub inherited: u64,
    /// For a rule that bans: the bucket as it would be had it started full.
    pub own: u64,
    pub who: Who,
    pub rule: u32,
    pub _reserved: u32,
}

/// What can be changed under a running program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Switches {
    /// Changes with the policy and with `muted`, and so outdates every [`Plan`].
    pub epoch: u64,
    /// Reasons to drop nothing at all, as bits.
    pub off: u64,
    /// Not zero while there are manual bans.
    pub banning: u64,
    /// When an [`UNCONFIRMED`](Self::UNCONFIRMED) policy stops dropping.
    pub deadline: u64,
    /// Not zero if a confirmed policy was enforced before that one. Only user space reads this.
    pub fallback: u64,
    /// The time, for a program that a test loaded with a clock of its own.
    pub scripted_now: u64,
    /// The rules that count what they would drop, and drop nothing: shadow and disabled ones.
    pub muted: RuleSet,
    /// The disabled ones alone. Only user space reads this.
    pub disabled: RuleSet,
    pub exits: [Exit; MAX_EXITS],
}

impl Switches {
    pub const SHADOW: u64 = 1;
    pub const DISABLED: u64 = 2;
    /// A reason only from the deadline on.
    pub const UNCONFIRMED: u64 = 4;

    #[inline(always)]
    pub fn are_off(&self, now: impl FnOnce() -> u64) -> bool {
        self.off != 0 && (self.off != Self::UNCONFIRMED || now() >= self.deadline)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Count {
    pub packets: u64,
    pub bytes: u64,
}

impl Count {
    #[inline(always)]
    pub fn add(&mut self, length: u32) {
        self.packets = self.packets.wrapping_add(1);
        self.bytes = self.bytes.wrapping_add(u64::from(length));
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Totals {
    pub passed: Count,
    pub dropped: Count,
    /// Passed, though a rule refused it.
    pub would_drop: Count,
    pub malformed: Count,
    /// Refused by one limit after another had been paid.
    pub raced: Count,
    /// Dropped under a ban, manual or a rule's.
    pub banned: Count,
    /// Dropped, and answered with a cookie.
    pub challenged: Count,
    pub outcomes: Outcomes,
    pub _reserved: [Count; 3],
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct RuleCounts {
    pub matched: Count,
    pub dropped: Count,
    pub would_drop: Count,
    /// Dropped under this rule's bans, and not counted in `dropped`.
    pub banned: Count,
    /// Of `dropped`.
    pub challenged: Count,
    /// Paid to a limit whose rate is leased.
    pub admitted: Count,
    pub outcomes: Outcomes,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Counters {
    pub totals: Totals,
    /// By slot.
    pub rules: [RuleCounts; SLOTS],
}

/// A packet's row in each field. Packets of one class match the same rules.
pub type Class = [u64; 3];

/// What the rules say about a class. Each CPU keeps its recent plans, so that most packets cost
/// the same under a thousand rules as under one.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Plan {
    pub class: Class,
    pub epoch: u64,
    /// What the allows and denies came to, and whose doing that is.
    pub filter: u32,
    pub filter_slot: u32,
    /// How many of `slots` count the packet as matched.
    pub matches: u64,
    pub slots: [u16; MAX_LIMITS],
    pub dry: Dry,
    /// The flags of all its limits together.
    pub flags: u64,
    pub _reserved: u64,
    /// By [`Plan::ENFORCED`] and its like.
    pub limits: [Limits; 6],
    pub _padding: [u64; 23],
}

impl Plan {
    pub const UNFILTERED: u32 = 0;
    pub const MUTED_DENY: u32 = 1;
    pub const ALLOWED: u32 = 2;
    pub const DENIED: u32 = 3;

    pub const ENFORCED: usize = 0;
    pub const MUTED: usize = 1;
    /// What a challenged SYN pays: the limits on answers, and those that drop by source or drop SYNs.
    pub const CHALLENGED: usize = 2;
    /// The limits that mark are in these two alone.
    pub const MARKING: usize = 3;
    pub const MUTED_MARKING: usize = 4;
    /// The limits on a rejection, filled in for each.
    pub const ANSWERING: usize = 5;
}

/// Limits that a packet pays all together or not at all, from narrow to wide.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Limits {
    pub count: u64,
    pub seats: [u16; MAX_LIMITS],
}

/// The last of a plan's buckets that was found dry. A flood against it needs no lookup.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Dry {
    /// Zero for none.
    pub until: u64,
    pub slot: u32,
    /// The rule's, and [`Dry::BANNED`].
    pub flags: u32,
    /// A shorter frame may still fit.
    pub length: u64,
    pub mask: Who,
    pub who: Who,
}

impl Dry {
    pub const BANNED: u32 = 1 << 16;
}

/// One matched limit, on its way to being paid.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Claim {
    pub key: u64,
    pub now: u64,
    pub charge: Charge,
    pub cell: u64,
    // These two are set only for a limit that is [`Rule::STAKED`].
    /// A refusal holds until this time at least.
    pub sure_until: u64,
    /// Not zero if another lane holds a debt that may be a stranger's.
    pub doubt: u64,
}

/// The limit that had no room.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Refusal {
    /// The rule's.
    pub slot: u32,
    /// The rule's, and [`Dry::BANNED`].
    pub flags: u32,
    /// Not zero if another CPU took the last token after a narrower limit had been paid.
    pub raced: u64,
}

/// A CPU's working space for the packet in hand.
///
/// This is here and not on the stack because the verifier does not track map memory: every path
/// through the parser then looks alike to it, and what follows is verified once.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Desk {
    pub packet: Packet,
    /// The bucket that rations new entries, in nanoseconds.
    pub inserts: u64,
    /// The clock's last reading, and the tick in which it was taken.
    pub time: u64,
    pub tick: u64,
    /// For a challenged SYN, as [`Host::cookie`](crate::host::Host::cookie) gave it.
    pub cookie: u64,
    pub refusal: Refusal,
    /// Which is the packet's, under a policy that rejects or marks.
    pub plan: u32,
    /// Not zero if it has yet to pay limits that mark.
    pub may_mark: u32,
    pub claims: [Claim; MAX_LIMITS],
    /// One that is about to be inserted. The stack has no room for it on Linux 6.1.
    pub entry: Entry,
    pub _padding: [u64; 7],
}

/// All that one CPU has to itself.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Cpu {
    pub desk: Desk,
    pub counters: Counters,
    pub plans: [Plan; 1 << PLAN_BITS],
    pub samples: Samples,
    pub draft: Draft,
}

// Powers of two index with a shift, and neighbouring CPUs must not share a cache line.
const _: () = assert!(
    size_of::<Plan>() == 512
        && size_of::<Meter>() == 128
        && size_of::<Rule>() == 128
        && size_of::<Cpu>().is_multiple_of(64)
);
