//! Fills in a sample from the packet in hand.
#![allow(unsafe_code)]

use aya_ebpf::{
    bindings::xdp_md,
    helpers::generated::{bpf_get_prandom_u32, bpf_xdp_load_bytes},
};
use limiter_common::{
    host::Host,
    opaque::opaque,
    sample::{SNAP, is_refusal},
};

use crate::{host::Kernel, maps};

/// Exported, so that the verifier walks it once. It is a packet's last use of its CPU's memory.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn limiter_sample(context: *mut xdp_md, verdict: u64) -> u32 {
    let (host, Some(cpu)) = (Kernel::<0>(context), maps::this_cpu()) else { return 0 };
    // SAFETY: the helper takes no arguments, and the context is the one that the kernel passed in.
    let (random, interface) = unsafe { (bpf_get_prandom_u32(), (*context).ingress_ifindex) };
    cpu.samples.take(verdict, host.tick(), random, |sample| {
        (sample.time, sample.interface, sample.packet, sample.captured) =
            (host.now(), interface, cpu.desk.packet, 0);
        if is_refusal(verdict) {
            let length = opaque((sample.packet.length as usize).wrapping_sub(1)).min(SNAP - 1) + 1;
            // SAFETY: `head` has room for `length` bytes.
            if unsafe {
                bpf_xdp_load_bytes(context, 0, sample.head.as_mut_ptr().cast(), length as u32)
            } == 0
            {
                sample.captured = length as u64;
            }
        }
    });
    0
}
