//! Fills in a sample from the packet in hand.
#![allow(unsafe_code)]

use aya_ebpf::{
    helpers::generated::{bpf_get_prandom_u32, bpf_xdp_load_bytes},
    programs::XdpContext,
};
use limiter_common::{
    decide::{Action, Verdict},
    host::Host,
    opaque::opaque,
    sample::SNAP,
};

use crate::{host::Kernel, maps};

#[inline(always)]
pub fn take(context: &XdpContext, verdict: Verdict) {
    let host = Kernel(context.ctx);
    // Found again, so that the path of an unsampled packet need not keep it.
    let Some(cpu) = maps::this_cpu() else { return };
    // SAFETY: the helper takes no arguments.
    let random = unsafe { bpf_get_prandom_u32() };
    cpu.samples.take(verdict, host.tick(), random, |sample| {
        (sample.time, sample.packet, sample.captured) = (host.now(), cpu.desk.packet, 0);
        sample.interface = context.ingress_ifindex() as u32;
        if verdict.action != Action::Pass {
            let length = opaque((sample.packet.length as usize).wrapping_sub(1)).min(SNAP - 1) + 1;
            // SAFETY: `head` has room for `length` bytes.
            if unsafe {
                bpf_xdp_load_bytes(context.ctx, 0, sample.head.as_mut_ptr().cast(), length as u32)
            } == 0
            {
                sample.captured = length as u64;
            }
        }
    });
}
