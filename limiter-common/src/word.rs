//! One 64-bit word of map memory that all CPUs share.

use core::sync::atomic::AtomicU64;
#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::Ordering;

use crate::opaque::opaque;

/// Swaps tried before giving up. Eight CPUs on one word need more than eight, and fewer than this.
const ATTEMPTS: u32 = 64;

#[derive(Debug, Default)]
#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    #[inline(always)]
    pub const fn new(value: u64) -> Self {
        Self(AtomicU64::new(value))
    }

    /// Lends out a plain word for atomic use.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn of(plain: &mut u64) -> &Self {
        // SAFETY: a `Word` is laid out as a `u64`, and the borrow keeps all other uses away.
        unsafe { &*core::ptr::from_mut(plain).cast() }
    }

    /// Raises the word to at least `floor`. `seen` is any value that it has held.
    #[inline(always)]
    pub fn raise(&self, seen: u64, floor: u64) {
        if seen < floor && self.swap(seen, floor).is_err() {
            contend(self, floor, 0, u64::MAX);
        }
    }
}

/// Sets `word` to `max(word, floor) + cost` against other CPUs, unless that passes `ceiling`.
/// Returns that sum either way, or zero if every swap was lost.
///
/// This is exported, and takes a pointer that may be null, so that the verifier walks the loop once and
/// not at every call.
#[inline(never)]
#[allow(unsafe_code)]
#[cfg_attr(target_arch = "bpf", unsafe(no_mangle))]
extern "C" fn limiter_contend(word: *const u64, floor: u64, cost: u64, ceiling: u64) -> u64 {
    // SAFETY: `contend` passes a reference.
    let Some(word) = (unsafe { (opaque(word as usize) as *const Word).as_ref() }) else { return 0 };
    let mut seen = word.load();
    for _ in 0..ATTEMPTS {
        let sum = seen.max(floor).wrapping_add(cost);
        if sum > ceiling || sum == seen {
            return sum;
        }
        match word.swap(seen, sum) {
            Ok(()) => return sum,
            Err(newer) => seen = newer,
        }
    }
    0
}

#[inline(always)]
pub fn contend(word: &Word, floor: u64, cost: u64, ceiling: u64) -> u64 {
    limiter_contend(word.0.as_ptr(), floor, cost, ceiling)
}

#[cfg(not(target_arch = "bpf"))]
impl Word {
    #[inline(always)]
    pub fn load(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }

    #[inline(always)]
    pub fn store(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    /// Replaces `old` with `new`, or returns what stands there instead.
    #[inline(always)]
    pub fn swap(&self, old: u64, new: u64) -> Result<(), u64> {
        self.0.compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).map(drop)
    }
}

// BPF has compare-and-swap from v3 on, but Rust's target description does not offer it, and
// ordered loads and stores need a newer kernel than we ask for.
#[cfg(target_arch = "bpf")]
#[allow(unsafe_code)]
impl Word {
    #[inline(always)]
    pub fn load(&self) -> u64 {
        // SAFETY: the pointer comes from a reference, and BPF loads an aligned word whole.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    #[inline(always)]
    pub fn store(&self, value: u64) {
        // SAFETY: the pointer comes from a cell, and BPF stores an aligned word whole.
        unsafe { self.0.as_ptr().write_volatile(value) }
    }

    #[inline(always)]
    pub fn swap(&self, old: u64, new: u64) -> Result<(), u64> {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
        // SAFETY: the pointer comes from an atomic, so it is valid and aligned.
        let (seen, _) =
            unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(self.0.as_ptr(), old, new) };
        if seen == old { Ok(()) } else { Err(seen) }
    }
}
