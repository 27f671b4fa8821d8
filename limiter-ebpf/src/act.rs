//! Carries out what follows a verdict. Each function is exported, so that the verifier walks it
//! once. Those that give XDP's verdict are a packet's last use of its CPU's memory.
#![allow(unsafe_code)]

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_PASS, XDP_TX},
        xdp_md,
    },
    helpers::generated::bpf_redirect,
};
use limiter_common::{answer::Draft, outcome, packet::Packet};

use crate::{apart::doubted, frame::Buffers, host::Kernel, maps};

#[inline(always)]
pub fn may_reject(context: *mut xdp_md, draft: &mut Draft, packet: &Packet) -> bool {
    // SAFETY: the pointers come from references.
    unsafe { limiter_may_reject(context, draft, packet) != 0 }
}

#[inline(never)]
#[unsafe(no_mangle)]
unsafe extern "C" fn limiter_may_reject(
    context: *mut xdp_md,
    draft: *mut Draft,
    packet: *const Packet,
) -> u32 {
    // SAFETY: the caller passes references.
    match unsafe { (doubted(draft).as_mut(), doubted(packet).as_ref()) } {
        (Some(draft), Some(packet)) => draft.may_reject(&Buffers(context), packet).into(),
        _ => 0,
    }
}

#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn limiter_challenge(context: *mut xdp_md) -> u32 {
    let Some(cpu) = maps::this_cpu() else { return XDP_DROP };
    if outcome::challenge(cpu, &mut Buffers(context)) { XDP_TX } else { XDP_DROP }
}

#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn limiter_reject(context: *mut xdp_md, slot: u32) -> u32 {
    let Some(cpu) = maps::this_cpu() else { return XDP_DROP };
    if outcome::reject(cpu, &mut Buffers(context), slot) { XDP_TX } else { XDP_DROP }
}

#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn limiter_redirect(context: *mut xdp_md, slot: u32) -> u32 {
    let Some(cpu) = maps::this_cpu() else { return XDP_DROP };
    let exit = outcome::redirect(&Kernel::<0>(context), cpu, &mut Buffers(context), slot);
    // SAFETY: the helper only notes the index. The kernel looks it up once we have returned.
    exit.map_or(XDP_DROP, |interface| unsafe { bpf_redirect(interface, 0) as u32 })
}

#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn limiter_mark(context: *mut xdp_md, dry_list: usize) -> u32 {
    if let Some(cpu) = maps::this_cpu() {
        outcome::mark(&Kernel::<{ u32::MAX }>(context), cpu, &mut Buffers(context), dry_list);
    }
    XDP_PASS
}
