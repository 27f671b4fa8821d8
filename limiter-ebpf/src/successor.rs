//! Hands the packets that pass to another XDP program.
#![allow(unsafe_code)]

use aya_ebpf::{
    bindings::xdp_action::XDP_PASS, btf_maps::ProgramArray, macros::btf_map, programs::XdpContext,
};

#[btf_map]
static SUCCESSOR: ProgramArray<1> = ProgramArray::new();

/// This must be part of the program's own function. From any other, the kernel allows a tail call
/// only while the stack is shallow.
#[inline(always)]
pub fn hand_over(context: &XdpContext, verdict: u32) -> u32 {
    if verdict == XDP_PASS {
        // SAFETY: nothing is left to drop.
        unsafe { SUCCESSOR.tail_call(context, 0) };
    }
    verdict
}
