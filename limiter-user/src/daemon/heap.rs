//! Returns freed memory to the system.
#![allow(unsafe_code)]

/// glibc would give each thread a heap of its own, whose top [`trim`] cannot release. Call this
/// before any thread starts.
pub fn keep_in_one_piece() {
    // SAFETY: it takes no pointers, and only tunes the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// glibc holds on to what is freed, and one large change can take hundreds of megabytes.
pub(super) fn trim() {
    // SAFETY: it takes no pointers, and releases only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
