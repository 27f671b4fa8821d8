//! Limits the name service modules through which a static binary looks up users, groups and hosts.
#![allow(unsafe_code)]

/// Restricts a static glibc to `files` and `dns`. It would otherwise load the modules named in
/// `/etc/nsswitch.conf`, and crash on those of another glibc. Call this before any thread starts.
pub(super) fn use_built_in_services() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: the call takes no pointers.
        let has_loader = unsafe { libc::getauxval(libc::AT_BASE) } != 0;
        if has_loader {
            return;
        }
        for (database, services) in
            [(c"passwd", c"files"), (c"group", c"files"), (c"hosts", c"files dns")]
        {
            // SAFETY: both arguments are C strings, which the call only reads.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}
