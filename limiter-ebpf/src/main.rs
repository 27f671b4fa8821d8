//! The XDP program: a thin shell that gives the decision a frame, a clock and the maps.
#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]

mod answer;
mod frame;
mod host;
mod log;
mod maps;
mod sample;
mod socket;

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS},
    macros::xdp,
    programs::XdpContext,
};
use limiter_common::{
    decide::{Action, Reason, conclude},
    host::Host,
    layout::Field,
    packet::{Unjudged, parse_for},
};

#[xdp(frags)]
#[inline(always)]
pub fn limiter(context: XdpContext) -> u32 {
    // The array has an element for every possible CPU. Should it not, stay reachable.
    let Some(cpu) = maps::this_cpu() else { return XDP_PASS };
    let frame = frame::Linear::new(&context);
    let mut parsed = parse_for(&maps::uses, &frame, &mut cpu.desk.packet);
    if parsed == Err(Unjudged::Malformed)
        && let Some(gathered) = frame.gather()
    {
        parsed = parse_for(&maps::uses, &gathered, &mut cpu.desk.packet);
    }
    let host = host::Kernel(context.ctx);
    let verdict = conclude(&host, cpu, &frame, parsed);
    if cpu.samples.is_due(verdict.action != Action::Pass, host.tick()) {
        sample::take(&context, verdict);
    }
    match verdict.action {
        Action::Drop
            if maps::uses(Field::Challenge) && matches!(verdict.reason, Reason::Challenged(_)) =>
        {
            answer::limiter_answer(context.ctx)
        }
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
