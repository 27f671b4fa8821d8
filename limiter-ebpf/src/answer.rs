//! Turns a challenged SYN into its answer, in place.
#![allow(unsafe_code)]

use aya_ebpf::{
    bindings::{
        xdp_action::{XDP_DROP, XDP_TX},
        xdp_md,
    },
    helpers::generated::{
        bpf_xdp_adjust_tail, bpf_xdp_get_buff_len, bpf_xdp_load_bytes, bpf_xdp_store_bytes,
    },
};
use limiter_common::answer::{LONGEST, syn_ack};

use crate::maps;

/// Some drivers send shorter frames as they are.
const SHORTEST_FRAME: u32 = 60;

/// The Ethernet header and its tags stay, with the addresses swapped. Exported, so that the
/// verifier walks it once.
#[inline(never)]
#[unsafe(no_mangle)]
pub extern "C" fn limiter_answer(context: *mut xdp_md) -> u32 {
    let Some(cpu) = maps::this_cpu() else { return XDP_DROP };
    let (syn, mut macs, mut sequence, mut answer) =
        (&cpu.desk.packet, [0_u8; 12], 0_u32, [0; LONGEST / 4]);
    let (network, transport) = (u32::from(syn.inner.network), u32::from(syn.inner.transport));
    // SAFETY: each buffer is as long as the size given with it, and the kernel checks the offsets.
    let error = unsafe {
        let error = bpf_xdp_load_bytes(context, 0, macs.as_mut_ptr().cast(), 12)
            | bpf_xdp_load_bytes(context, transport + 4, (&raw mut sequence).cast(), 4);
        let start = syn_ack(syn, u32::from_be(sequence), cpu.desk.cookie, &mut answer);
        let length = (network + (LONGEST - start) as u32).max(SHORTEST_FRAME);
        let answer = answer.as_mut_ptr().cast::<u8>();
        error
            | bpf_xdp_adjust_tail(context, length as i32 - bpf_xdp_get_buff_len(context) as i32)
            | bpf_xdp_store_bytes(context, 0, macs[6..].as_mut_ptr().cast(), 6)
            | bpf_xdp_store_bytes(context, 6, macs.as_mut_ptr().cast(), 6)
            | match start {
                0 => bpf_xdp_store_bytes(context, network, answer.cast(), LONGEST as u32),
                _ => bpf_xdp_store_bytes(
                    context,
                    network,
                    answer.add(20).cast(),
                    LONGEST as u32 - 20,
                ),
            }
    };
    if error == 0 { XDP_TX } else { XDP_DROP }
}
