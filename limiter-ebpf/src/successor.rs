//! Hands the packets that pass to another XDP program.
#![allow(unsafe_code)]

use aya_ebpf::{
    bindings::xdp_action::XDP_PASS, btf_maps::ProgramArray, macros::btf_map, programs::XdpContext,
};

#[btf_map]
static SUCCESSOR: ProgramArray<1> = ProgramArray::new();

/// Jumps to the other program if `verdict` is a pass.
///
/// This must be inlined into the program's main function. From a subprogram, the kernel allows a tail call
/// only while the stack is shallow.
#[inline(always)]
pub fn hand_over(context: &XdpContext, verdict: u32) -> u32 {
    if verdict == XDP_PASS {
        // SAFETY: the caller has no destructor left to run.
        unsafe { SUCCESSOR.tail_call(context, 0) };
    }
    verdict
}
