//! Gives the CPU and the kernel hints about tables that are far larger than the caches. No hint
//! changes a result.

#![allow(unsafe_code)]

const HUGE_PAGE: usize = 2 << 20;

/// Starts loading the cache line in which `value` begins.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 has SSE, and a prefetch neither faults nor writes.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast());
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Asks for huge pages, which spare random accesses their TLB misses. This affects only memory that
/// has not been touched yet.
pub fn prefer_huge_pages<T>(table: &[T]) {
    let start = table.as_ptr().addr();
    let first = start.next_multiple_of(HUGE_PAGE);
    let length = (start + size_of_val(table)).saturating_sub(first) / HUGE_PAGE * HUGE_PAGE;
    let pages = table.as_ptr().with_addr(first).cast_mut();
    // SAFETY: the range is empty or lies within `table`, and this advice leaves its contents alone.
    unsafe { libc::madvise(pages.cast(), length, libc::MADV_HUGEPAGE) };
}
