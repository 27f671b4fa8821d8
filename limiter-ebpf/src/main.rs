//! The XDP program: a thin shell that gives the decision a frame, a clock and the maps.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod act;
mod apart;
mod frame;
mod host;
mod log;
mod maps;
mod sample;
mod socket;
mod successor;

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    macros::xdp,
    programs::XdpContext,
};
use limiter_common::{
    decide::decide,
    host::Rules,
    layout::Field,
    outcome::Sequel,
    packet::{Unjudged, parse_for},
};

// The loader picks the first of these that is built for all that the policy uses.

#[xdp(frags)]
#[inline(always)]
pub fn limiter(context: XdpContext) -> u32 {
    run::<{ Field::COMMON }>(&context)
}

#[xdp(frags)]
#[inline(always)]
pub fn limiter_headers(context: XdpContext) -> u32 {
    run::<{ Field::HEADERS }>(&context)
}

#[xdp(frags)]
#[inline(always)]
pub fn limiter_full(context: XdpContext) -> u32 {
    run::<{ u32::MAX }>(&context)
}

// A tail call costs even a program that never makes it, so it has builds of its own. There are two
// because the kernel joins only programs that agree on whether a frame may lie in several buffers.

#[xdp]
#[inline(always)]
pub fn limiter_before(context: XdpContext) -> u32 {
    successor::hand_over(&context, run::<{ u32::MAX }>(&context))
}

#[xdp(frags)]
#[inline(always)]
pub fn limiter_before_frags(context: XdpContext) -> u32 {
    successor::hand_over(&context, run::<{ u32::MAX }>(&context))
}

#[inline(always)]
fn run<const FIELDS: u32>(context: &XdpContext) -> u32 {
    // The array has an element for every possible CPU. Should it not, stay reachable.
    let Some(cpu) = maps::this_cpu() else { return XDP_PASS };
    let host = host::Kernel::<FIELDS>(context.ctx);
    let uses = |field| host.uses(field);
    let frame = frame::Linear::new(context, uses(Field::Length) || uses(Field::Size));
    let mut parsed = parse_for(&uses, &frame, &mut cpu.desk.packet);
    if parsed == Err(Unjudged::Malformed) && frame.is_split() {
        parsed = frame::parse_gathered(context, &mut cpu.desk.packet);
    }
    let verdict = decide(&host, cpu, &frame, parsed);
    match verdict.sequel(&host, cpu, |draft, packet| act::may_reject(context.ctx, draft, packet)) {
        Sequel::Pass => XDP_PASS,
        Sequel::Drop => XDP_DROP,
        Sequel::Challenge => act::limiter_challenge(context.ctx),
        Sequel::Reject(slot) => act::limiter_reject(context.ctx, slot),
        Sequel::Redirect(slot) => act::limiter_redirect(context.ctx, slot),
        Sequel::Mark(list) => act::limiter_mark(context.ctx, list),
    }
}

#[allow(unsafe_code)]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

/// Nothing reaches this: the verifier would refuse the loop.
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    loop {}
}
