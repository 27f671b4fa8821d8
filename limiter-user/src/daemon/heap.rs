//! Returns freed memory to the system.
#![allow(unsafe_code)]

/// Makes all threads share one arena, because [`trim`] cannot release the top of a per-thread arena.
/// Call this before any thread starts.
pub(crate) fn use_one_arena() {
    // SAFETY: the call takes no pointers, and only tunes the allocator.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Releases the freed memory that glibc keeps. One large change can free hundreds of megabytes.
pub(super) fn trim() {
    // SAFETY: the call takes no pointers, and releases only memory that is free.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}
