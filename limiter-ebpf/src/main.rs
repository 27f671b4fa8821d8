//! The XDP program: a thin shell that gives the decision a frame, a clock and the maps.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod frame;
mod host;
mod log;
mod maps;
mod sample;

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    macros::xdp,
    programs::XdpContext,
};
use limiter_common::{
    decide::{Action, conclude},
    host::Host,
    packet::{Unjudged, parse},
};

#[xdp(frags)]
pub fn limiter(context: XdpContext) -> u32 {
    // The array has an element for every possible CPU. Should it not, stay reachable.
    let Some(cpu) = maps::this_cpu() else { return XDP_PASS };
    let frame = frame::Linear::new(&context);
    let mut parsed = parse(&frame, &mut cpu.desk.packet);
    if parsed == Err(Unjudged::Malformed)
        && let Some(gathered) = frame.gather()
    {
        parsed = parse(&gathered, &mut cpu.desk.packet);
    }
    let verdict = conclude(&host::Kernel, cpu, &frame, parsed);
    if cpu.samples.is_due(verdict.action != Action::Pass, host::Kernel.tick()) {
        sample::take(&context, verdict);
    }
    match verdict.action {
        Action::Drop => XDP_DROP,
        Action::Pass | Action::WouldDrop => XDP_PASS,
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
