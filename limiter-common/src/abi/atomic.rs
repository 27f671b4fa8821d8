//! An atomic 64-bit integer in map memory, which works both in BPF and in user space.

use core::sync::atomic::AtomicU64;
#[cfg(not(target_arch = "bpf"))]
use core::sync::atomic::Ordering;

use crate::verifier::opaque;

/// The verifier needs a bound on every loop. Eight CPUs that contend for one value need more than
/// eight attempts, and fewer than this.
const MAX_ATTEMPTS: u32 = 64;

#[derive(Debug, Default)]
#[cfg_attr(not(target_arch = "bpf"), derive(bytemuck::Zeroable))]
#[repr(transparent)]
pub struct Atomic64(AtomicU64);

impl Atomic64 {
    #[inline(always)]
    pub const fn new(value: u64) -> Self {
        Self(AtomicU64::new(value))
    }

    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) fn from_mut(plain: &mut u64) -> &Self {
        // SAFETY: an `Atomic64` is laid out as a `u64`, and the borrow keeps all other uses away.
        unsafe { &*core::ptr::from_mut(plain).cast() }
    }

    /// Raises the value to at least `floor`. The caller has loaded `seen` from it at some time.
    #[inline(always)]
    pub fn raise(&self, seen: u64, floor: u64) {
        if seen < floor && self.compare_exchange(seen, floor).is_err() {
            self.bounded_add(floor, 0, u64::MAX);
        }
    }

    /// Sets the value to `max(value, floor) + amount`, unless that is above `ceiling`. Returns that sum
    /// in both cases, or zero if other CPUs won every attempt.
    #[inline(always)]
    pub(crate) fn bounded_add(&self, floor: u64, amount: u64, ceiling: u64) -> u64 {
        limiter_bounded_add(self.0.as_ptr(), floor, amount, ceiling)
    }
}

/// This is a global subprogram, so that the verifier walks the loop once and not at every call. The
/// verifier takes a global subprogram's pointer to be possibly null.
#[inline(never)]
#[allow(unsafe_code)]
#[cfg_attr(target_arch = "bpf", unsafe(no_mangle))]
extern "C" fn limiter_bounded_add(value: *const u64, floor: u64, amount: u64, ceiling: u64) -> u64 {
    // SAFETY: `bounded_add` passes a reference.
    let value = unsafe { (opaque(value as usize) as *const Atomic64).as_ref() };
    let Some(value) = value else { return 0 };
    let mut seen = value.load();
    for _ in 0..MAX_ATTEMPTS {
        let sum = seen.max(floor).wrapping_add(amount);
        if sum > ceiling || sum == seen {
            return sum;
        }
        match value.compare_exchange(seen, sum) {
            Ok(()) => return sum,
            Err(newer) => seen = newer,
        }
    }
    0
}

#[cfg(not(target_arch = "bpf"))]
impl Atomic64 {
    #[inline(always)]
    pub fn load(&self) -> u64 {
        self.0.load(Ordering::SeqCst)
    }

    #[inline(always)]
    pub fn store(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    /// Replaces `old` with `new`. If the value is not `old`, returns it as the error.
    #[inline(always)]
    pub fn compare_exchange(&self, old: u64, new: u64) -> Result<(), u64> {
        self.0.compare_exchange(old, new, Ordering::SeqCst, Ordering::SeqCst).map(drop)
    }
}

// BPF has compare-and-exchange from v3 on, but Rust's target description does not offer it, and
// ordered loads and stores need a newer kernel than we ask for.
#[cfg(target_arch = "bpf")]
#[allow(unsafe_code)]
impl Atomic64 {
    #[inline(always)]
    pub fn load(&self) -> u64 {
        // SAFETY: the pointer comes from a reference, and BPF loads an aligned `u64` in one piece.
        unsafe { self.0.as_ptr().read_volatile() }
    }

    #[inline(always)]
    pub fn store(&self, value: u64) {
        // SAFETY: the pointer comes from an atomic, and BPF stores an aligned `u64` in one piece.
        unsafe { self.0.as_ptr().write_volatile(value) }
    }

    #[inline(always)]
    pub fn compare_exchange(&self, old: u64, new: u64) -> Result<(), u64> {
        use core::intrinsics::{AtomicOrdering::SeqCst, atomic_cxchg};
        // SAFETY: the pointer comes from an atomic, so it is valid and aligned.
        let (seen, _) =
            unsafe { atomic_cxchg::<_, { SeqCst }, { SeqCst }>(self.0.as_ptr(), old, new) };
        if seen == old { Ok(()) } else { Err(seen) }
    }
}
