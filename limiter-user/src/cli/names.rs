//! How a static binary looks up users, groups and hosts.
#![allow(unsafe_code)]

/// A static glibc would load whichever modules `/etc/nsswitch.conf` names, and those of another
/// glibc crash it. This keeps it to the two that are built in. Call it before any thread starts.
pub fn keep_to_built_in_services() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: it takes no pointers.
        let has_loader = unsafe { libc::getauxval(libc::AT_BASE) } != 0;
        if has_loader {
            return;
        }
        for (database, services) in
            [(c"passwd", c"files"), (c"group", c"files"), (c"hosts", c"files dns")]
        {
            // SAFETY: both are C strings, which it only reads.
            unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
        }
    }
}
