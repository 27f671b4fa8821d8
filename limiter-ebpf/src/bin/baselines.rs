//! The programs that the benchmark measures the limiter against, and one that feeds it.
#![no_std]
#![no_main]
#![allow(unsafe_code)]

use aya_ebpf::{
    bindings::{
        BPF_F_NO_PREALLOC,
        xdp_action::{XDP_ABORTED, XDP_DROP, XDP_PASS},
    },
    helpers::generated::bpf_ktime_get_ns,
    macros::{map, xdp},
    maps::{LpmTrie, LruHashMap, PerCpuArray, ProgramArray, lpm_trie::Key},
    programs::XdpContext,
};

/// The start of an Ethernet frame that holds IPv4, up to the source address.
#[repr(C, packed)]
struct Head {
    /// `forge` keeps three numbers in the MAC addresses: a count of the frames so far, the number of
    /// sources less one, and the network of the sources, which is zero for anywhere.
    count: u32,
    mask: u32,
    network: u32,
    ether_type: [u8; 2],
    _ip: [u8; 12],
    source: u32,
}

#[inline(always)]
fn head(context: &XdpContext) -> Option<&'static mut Head> {
    if context.data() + size_of::<Head>() > context.data_end() {
        return None;
    }
    // SAFETY: the bytes are in the frame, which this run has to itself.
    Some(unsafe { &mut *(context.data() as *mut Head) }).filter(|head| head.ether_type == [8, 0])
}

#[xdp(frags)]
pub fn floor(_: XdpContext) -> u32 {
    XDP_DROP
}

#[map]
static FORGED_FOR: ProgramArray = ProgramArray::with_max_entries(1, 0);

/// A test run repeats one frame. This gives it the next of a cycle of scattered sources.
#[xdp(frags)]
pub fn forge(context: XdpContext) -> u32 {
    if let Some(head) = head(&context) {
        head.count = head.count.wrapping_add(1);
        let scattered = (head.count & head.mask).wrapping_mul(0x9e37_79b1);
        head.source = match head.network {
            0 => (scattered ^ scattered >> 15).wrapping_mul(0x85eb_ca6b),
            network => network | scattered & head.mask,
        }
        .to_be();
        // SAFETY: nothing is left on the stack that needs dropping.
        unsafe { FORGED_FOR.tail_call(&context, 0) };
    }
    XDP_ABORTED
}

#[repr(C)]
struct Bucket {
    /// The credit, in nanoseconds.
    credit: u64,
    refilled: u64,
}

#[map]
static BUCKETS: LruHashMap<u32, Bucket> = LruHashMap::with_max_entries(1 << 18, 0);
#[map]
static DROPS: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// The limiter of the tutorials: 20 packets a second per IPv4 source, with no atomics.
#[xdp(frags)]
pub fn textbook(context: XdpContext) -> u32 {
    const COST: u64 = 50_000_000;
    const BURST: u64 = 40 * COST;
    let Some(head) = head(&context) else { return XDP_PASS };
    // SAFETY: the helper takes no arguments.
    let (source, now) = (head.source, unsafe { bpf_ktime_get_ns() });
    // SAFETY: a racing write can only miscount.
    let Some(bucket) = BUCKETS.get_ptr_mut(source).map(|bucket| unsafe { &mut *bucket }) else {
        let _ = BUCKETS.insert(source, Bucket { credit: BURST - COST, refilled: now }, 0);
        return XDP_PASS;
    };
    bucket.credit = (bucket.credit + (now - bucket.refilled)).min(BURST);
    bucket.refilled = now;
    if bucket.credit >= COST {
        bucket.credit -= COST;
        return XDP_PASS;
    }
    if let Some(drops) = DROPS.get_ptr_mut(0) {
        // SAFETY: the counter is this CPU's.
        unsafe { *drops += 1 };
    }
    XDP_DROP
}

#[map]
static LISTED: LpmTrie<u32, u8> = LpmTrie::with_max_entries(1 << 21, BPF_F_NO_PREALLOC);

/// A block list in the kernel's own longest-prefix trie.
#[xdp(frags)]
pub fn lpm(context: XdpContext) -> u32 {
    match head(&context).and_then(|head| LISTED.get(Key::new(32, head.source))) {
        Some(_) => XDP_DROP,
        None => XDP_PASS,
    }
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
