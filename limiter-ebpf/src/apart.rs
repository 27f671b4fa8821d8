//! The decision's loops, as functions that every build of the program shares.
//!
//! The verifier checks an exported function once, on its own. Inlined, Linux 6.1 would walk them
//! again for each way of reaching them, and give up on a policy that uses every feature.
#![allow(unsafe_code)]

use limiter_common::{
    admit::{Refusal, admit},
    classify::draw,
    host::Host,
    layout::{Desk, Limits, Plan},
    opaque::opaque,
    stake::{self, Lane},
};

use crate::host::Kernel;

/// None of them looks at the frame or at sockets, so this needs no context.
const HOST: Kernel<{ u32::MAX }> = Kernel(core::ptr::null_mut());

/// The verifier takes an exported function's pointers to be possibly null, and wants a check that
/// the optimiser would remove.
#[inline(always)]
pub fn doubted<T>(pointer: *const T) -> *mut T {
    opaque(pointer as usize) as *mut T
}

/// # Safety
/// Here and below, each pointer must come from a reference of its kind.
#[inline(never)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limiter_draw(plan: *mut Plan) -> u32 {
    // SAFETY: the caller's promise.
    if let Some(plan) = unsafe { doubted(plan).as_mut() } {
        draw(&HOST, &HOST.switches().muted, plan);
    }
    0
}

/// Returns zero, or fills in `refusal`.
///
/// # Safety
/// As for [`limiter_draw`].
#[inline(never)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limiter_admit(
    desk: *mut Desk,
    limits: *const Limits,
    refusal: *mut Refusal,
) -> u32 {
    // SAFETY: the caller's promise.
    let lent =
        unsafe { (doubted(desk).as_mut(), doubted(limits).as_ref(), doubted(refusal).as_mut()) };
    let (Some(desk), Some(limits), Some(refusal)) = lent else { return 0 };
    let Err(found) = admit(&HOST, desk, limits) else { return 0 };
    *refusal = found;
    1
}

#[inline(always)]
unsafe fn with_claims(
    desk: *mut Desk,
    limits: *const Limits,
    work: impl Fn(&mut Desk, &Limits),
) -> u32 {
    // SAFETY: the caller's promise.
    if let (Some(desk), Some(limits)) =
        unsafe { (doubted(desk).as_mut(), doubted(limits).as_ref()) }
    {
        work(desk, limits);
    }
    0
}

/// # Safety
/// As for [`limiter_draw`].
#[inline(never)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limiter_stake_all(desk: *mut Desk, limits: *const Limits) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { with_claims(desk, limits, |desk, limits| stake::stake_all(&HOST, desk, limits)) }
}

/// # Safety
/// As for [`limiter_draw`].
#[inline(never)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limiter_stake(desk: *mut Desk, limits: *const Limits, at: usize) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { with_claims(desk, limits, |desk, limits| stake::stake(&HOST, desk, limits, at)) }
}

/// # Safety
/// As for [`limiter_draw`].
#[inline(never)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limiter_borrow(desk: *mut Desk, limits: *const Limits, at: usize) -> u32 {
    // SAFETY: the caller's promise.
    unsafe { with_claims(desk, limits, |desk, limits| stake::borrow(&HOST, desk, limits, at)) }
}

/// # Safety
/// As for [`limiter_draw`].
#[inline(never)]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn limiter_held(desk: *mut Desk, lane: u64, horizon: u64) -> u64 {
    // SAFETY: the caller's promise.
    unsafe { doubted(desk).as_mut() }
        .map_or(0, |desk| stake::held(&HOST, desk, Lane(lane), horizon))
}
