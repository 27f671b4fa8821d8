//! Keeps the optimiser from rewriting code into something that BPF or its verifier refuses.
//! In user space all of this does nothing.
#![allow(unsafe_code)]

/// Returns `value`, having hidden where it came from.
#[inline(always)]
#[allow(unused_mut)]
pub fn opaque(mut value: usize) -> usize {
    #[cfg(target_arch = "bpf")]
    // SAFETY: it moves a register to itself, which the JIT leaves out.
    unsafe {
        core::arch::asm!("{0} = {0}", inout(reg) value, options(nomem, nostack, pure));
    }
    value
}

/// `a.min(b)`, with no branch for the verifier to follow both ways.
#[inline(always)]
pub fn least(a: u64, b: u64) -> u64 {
    let difference = opaque(a.wrapping_sub(b) as usize) as u64;
    let borrow = opaque((!a & b | !(a ^ b) & difference) as usize) as i64 >> 63;
    b.wrapping_add(difference & opaque(borrow as usize) as u64)
}

/// An element of an array whose length is a power of two. The mask stays in the program even
/// where the optimiser can prove it idle, since the verifier may not follow the proof.
#[inline(always)]
pub fn at<T, const N: usize>(array: &[T; N], index: usize) -> &T {
    const { assert!(N.is_power_of_two()) };
    &array[opaque(index) % N]
}

#[inline(always)]
pub fn at_mut<T, const N: usize>(array: &mut [T; N], index: usize) -> &mut T {
    const { assert!(N.is_power_of_two()) };
    &mut array[opaque(index) % N]
}

/// Makes what follows read `place` from memory again. The verifier tracks registers and not map
/// memory, so all the paths that meet here look alike to it, and it follows only one.
#[inline(always)]
#[allow(unused_mut)]
pub fn afresh<T>(place: &mut T) -> &mut T {
    let mut pointer = core::ptr::from_mut(place);
    #[cfg(target_arch = "bpf")]
    // SAFETY: it moves a register to itself.
    unsafe {
        core::arch::asm!("{0} = {0}", inout(reg) pointer, options(nostack));
    }
    // SAFETY: this is the reference that came in.
    unsafe { &mut *pointer }
}
