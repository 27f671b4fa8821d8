//! The larger steps of the decision, as functions that every build of the program shares.
//!
//! The verifier checks an exported function once, on its own. Inlined, Linux 6.1 would walk them
//! again for each way of reaching them, and give up on a policy that uses every feature. The stack
//! would have to hold all their variables at once, too.
#![allow(unsafe_code)]

use aya_ebpf::bindings::xdp_md;
use limiter_common::{
    admit, ban, classify,
    host::Host,
    known,
    layout::{Desk, Limits, Plan},
    opaque::opaque,
    stake::{self, Lane},
};

use crate::host::Kernel;

/// For the steps that look neither at the frame nor at sockets.
const HOST: Kernel<{ u32::MAX }> = Kernel(core::ptr::null_mut());

/// The verifier takes an exported function's pointers to be possibly null, and wants a check that
/// the optimiser would remove.
#[inline(always)]
pub fn doubted<T>(pointer: *const T) -> *mut T {
    opaque(pointer as usize) as *mut T
}

/// Exports functions that take references, and then plain values. Each gives a number.
macro_rules! export {
    ($(
        fn $name:ident($($lent:ident: $kind:ty => $lend:ident),+ $(; $($plain:ident: $type:ty),+)?)
        $body:block
    )+) => {$(
        /// # Safety
        /// Each pointer must come from a reference, and a `*mut` one from a mutable reference.
        #[inline(never)]
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn $name($($lent: $kind),+ $($(, $plain: $type)+)?) -> u64 {
            $(
                // SAFETY: the caller's promise.
                let Some($lent) = (unsafe { doubted($lent).$lend() }) else { return 0 };
            )+
            $body
        }
    )+};
}

export! {
    fn limiter_draw(plan: *mut Plan => as_mut) {
        classify::draw(&HOST, &HOST.switches().muted, plan);
        0
    }
    fn limiter_admit(desk: *mut Desk => as_mut, plan: *mut Plan => as_mut; list: usize) {
        admit::admit(&HOST, desk, plan, list).into()
    }
    fn limiter_is_banned(desk: *mut Desk => as_mut) {
        ban::is_manual(&HOST, desk).into()
    }
    fn limiter_watch_handshakes(desk: *mut Desk => as_mut; context: *mut xdp_md) {
        known::watch_handshakes(&Kernel::<{ u32::MAX }>(context), desk);
        0
    }
    fn limiter_sight(desk: *mut Desk => as_mut) {
        known::sight(&HOST, desk);
        0
    }
    fn limiter_stake_all(desk: *mut Desk => as_mut, limits: *const Limits => as_ref) {
        stake::stake_all(&HOST, desk, limits);
        0
    }
    fn limiter_stake(desk: *mut Desk => as_mut, limits: *const Limits => as_ref; position: usize) {
        stake::stake(&HOST, desk, limits, position);
        0
    }
    fn limiter_borrow(desk: *mut Desk => as_mut, limits: *const Limits => as_ref; child: usize) {
        stake::borrow(&HOST, desk, limits, child);
        0
    }
    fn limiter_held(desk: *mut Desk => as_mut; lane: u64, horizon: u64) {
        stake::held(&HOST, desk, Lane(lane), horizon)
    }
}
