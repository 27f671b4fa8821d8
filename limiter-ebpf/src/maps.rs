//! The maps, and the only code that turns their pointers into references.
//!
//! The loader sets the sizes that are given here as one.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;

use aya_ebpf::{
    Global,
    bindings::{BPF_F_INNER_MAP, BPF_F_MMAPABLE, BPF_NOEXIST},
    btf_maps::{Array, ArrayOfMaps, LruHashMap, PerCpuArray},
    helpers::generated::bpf_get_smp_processor_id,
    macros::btf_map,
};
use bytemuck::Zeroable;
use limiter_common::{
    layout::{Bucket, Cpu, Entry, Field, Meters, Roll, SLOTS, Switches, Table, Tables},
    opaque::opaque,
    packet::MAX_READ,
    term::Schedule,
    trie::Node,
    word::Word,
};

// State, which outlives this program.

#[btf_map]
static SOURCES: LruHashMap<u64, Entry, 1> = LruHashMap::new();
#[btf_map]
static SERVICES: LruHashMap<u64, Entry, 1> = LruHashMap::new();
#[btf_map]
static OFFENDERS: LruHashMap<u64, Entry, 1> = LruHashMap::new();
/// Holds [`Node`]s. Linux 6.1 would match an inner map of structs only with one that has BTF.
#[btf_map]
static BANS: ArrayOfMaps<Array<[u64; 2], 1, { (BPF_F_INNER_MAP | BPF_F_MMAPABLE) as usize }>, 1> =
    ArrayOfMaps::new();
#[btf_map]
static CELLS: ArrayOfMaps<Array<u64, 1, { (BPF_F_INNER_MAP | BPF_F_MMAPABLE) as usize }>, SLOTS> =
    ArrayOfMaps::new();
/// A plain array, since a per-CPU map's values stop at 32 KiB.
#[btf_map]
static CPUS: Array<Cpu, 1, { BPF_F_MMAPABLE as usize }> = Array::new();

// These two are state only once a policy has a reserve.
#[btf_map]
static KNOWN: LruHashMap<u64, u64, 1> = LruHashMap::new();
#[btf_map]
static CANDIDATES: LruHashMap<u64, u64, 1> = LruHashMap::new();

// The policy, which is loaded with this program.

#[btf_map]
static NODES: Array<Node, 1, { BPF_F_MMAPABLE as usize }> = Array::new();
/// By seat.
#[btf_map]
static SCHEDULES: Array<Schedule, 1, { BPF_F_MMAPABLE as usize }> = Array::new();

#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.tables")]
pub static TABLES: Section<Tables> = Section::zeroed();
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.meters")]
pub static METERS: Section<Meters> = Section::zeroed();
#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.switches")]
pub static SWITCHES: Section<Switches> = Section::zeroed();

#[unsafe(no_mangle)]
#[unsafe(link_section = ".bss.overload")]
pub static OVERLOAD: Word = Word::new(0);

#[unsafe(no_mangle)]
static FIELDS: Global<u32> = Global::new(0);

/// Not zero where the time comes from [`SWITCHES`], as tests ask.
#[unsafe(no_mangle)]
pub static SCRIPTED: Global<u32> = Global::new(0);

#[btf_map]
static HEADS: PerCpuArray<[u8; MAX_READ], 1> = PerCpuArray::new();

#[btf_map]
static COOKIES: PerCpuArray<u64, 256> = PerCpuArray::new();
#[btf_map]
static DRAFTS: PerCpuArray<Entry, 1> = PerCpuArray::new();
#[btf_map]
static QUIET: PerCpuArray<u64, 1> = PerCpuArray::new();

/// A value in an ELF section of its own. It becomes a map that user space writes and that the
/// program reads with no lookup.
#[repr(transparent)]
pub struct Section<T>(UnsafeCell<T>);

// SAFETY: the program only reads a section.
unsafe impl<T> Sync for Section<T> {}

impl<T: Zeroable> Section<T> {
    const fn zeroed() -> Self {
        Self(UnsafeCell::new(bytemuck::zeroed()))
    }

    #[inline(always)]
    pub fn get(&self) -> &T {
        // SAFETY: the map lives as long as the program. User space changes whole words, any
        // value of which is valid.
        unsafe { &*self.0.get() }
    }
}

/// A value that the loader has fixed. Unlike a volatile load, this lets the optimiser read it once.
#[inline(always)]
pub fn constant(global: &'static Global<u32>) -> u32 {
    // SAFETY: a `Global` is its value, and the loader freezes it before the program runs.
    unsafe { *(opaque(core::ptr::from_ref(global) as usize) as *const u32) }
}

#[inline(always)]
pub fn uses(field: Field) -> bool {
    constant(&FIELDS) & field as u32 != 0
}

/// The caller drops any earlier reference first.
#[inline(always)]
pub fn this_cpu() -> Option<&'static mut Cpu> {
    // SAFETY: XDP programs neither migrate nor nest, so this run alone uses this CPU's element.
    unsafe { CPUS.get_ptr_mut(bpf_get_smp_processor_id())?.as_mut() }
}

/// Scratch space. The caller drops any earlier reference first.
#[inline(always)]
pub fn head_buffer() -> Option<&'static mut [u8; MAX_READ]> {
    // SAFETY: as in `this_cpu`.
    unsafe { HEADS.get_ptr_mut(0)?.as_mut() }
}

#[inline(always)]
pub fn recent_cookie(index: u8) -> Option<&'static mut u64> {
    // SAFETY: as in `this_cpu`.
    unsafe { COOKIES.get_ptr_mut(index.into())?.as_mut() }
}

#[inline(always)]
pub fn quiet_until() -> Option<&'static mut u64> {
    // SAFETY: as in `this_cpu`.
    unsafe { QUIET.get_ptr_mut(0)?.as_mut() }
}

/// The manual bans as they stand. A walk keeps to the one trie, even if user space swaps it.
#[inline(always)]
pub fn bans() -> Option<impl Fn(u32) -> Option<&'static Node>> {
    BANS.get(0).map(|nodes| move |index| nodes.get(index).map(bytemuck::must_cast_ref))
}

#[inline(always)]
pub fn node(index: u32) -> Option<&'static Node> {
    NODES.get(index)
}

#[inline(always)]
pub fn schedule(seat: u32) -> Option<&'static Schedule> {
    SCHEDULES.get(seat)
}

#[inline(always)]
pub fn bucket(table: Table, key: u64) -> Option<&'static Bucket> {
    // One call per map, because the kernel inlines a lookup only where it knows the map.
    // Null stands for `None`, whose unset pointer the verifier would not let the compiler copy.
    let entry = match table {
        Table::Sources => apart::<0, _>(SOURCES.get_ptr_mut(key).unwrap_or_default()),
        Table::Services => apart::<1, _>(SERVICES.get_ptr_mut(key).unwrap_or_default()),
        Table::Offenders => OFFENDERS.get_ptr_mut(key).unwrap_or_default(),
    };
    // SAFETY: an entry starts with its bucket, whose fields are all atomic. The map's memory
    // is allocated up front, so it stays valid even if the entry is evicted meanwhile.
    unsafe { entry.cast::<Bucket>().as_ref() }
}

/// Keeps the optimiser from merging the calls in two arms of a `match`.
#[inline(always)]
fn apart<const ARM: u8, T>(value: T) -> T {
    // SAFETY: it jumps to the next instruction, and the verifier removes it.
    unsafe { core::arch::asm!("goto +0 /* {0} */", const ARM, options(nomem, nostack)) };
    value
}

#[inline(always)]
pub fn insert(table: Table, key: u64, entry: &Entry) {
    let map = match table {
        Table::Sources => &SOURCES,
        Table::Services => &SERVICES,
        Table::Offenders => &OFFENDERS,
    };
    // Linux 6.1 takes a value from the stack or from a map, and not from a function's argument.
    // SAFETY: as in `this_cpu`.
    let Some(draft) = DRAFTS.get_ptr_mut(0).and_then(|draft| unsafe { draft.as_mut() }) else {
        return;
    };
    *draft = *entry;
    // After a failure the key goes on using its cell.
    let _ = map.insert(key, draft, BPF_NOEXIST.into());
}

#[inline(always)]
fn clients(roll: Roll) -> &'static LruHashMap<u64, u64, 1> {
    match roll {
        Roll::Known => &KNOWN,
        Roll::Candidates => &CANDIDATES,
    }
}

#[inline(always)]
pub fn client(roll: Roll, key: u64) -> Option<&'static Word> {
    // SAFETY: as in `bucket`.
    unsafe { clients(roll).get_ptr_mut(key)?.cast::<Word>().as_ref() }
}

#[inline(always)]
pub fn enrol(roll: Roll, key: u64, value: u64) {
    // After a failure the client's next packet tries again.
    let _ = clients(roll).insert(key, value, BPF_NOEXIST.into());
}

#[inline(always)]
pub fn cell(shelf: u32, index: u32) -> Option<&'static Word> {
    // SAFETY: a `Word` is an atomic `u64`, and the kernel frees an inner map only after every
    // program that could have found it has returned.
    unsafe { CELLS.get_value_ptr_mut(shelf, &index)?.cast::<Word>().as_ref() }
}
