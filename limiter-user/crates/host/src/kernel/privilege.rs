//! Checks this process's capabilities, because the kernel's own EPERM does not name the missing one.

use anyhow::{Result, ensure};
use caps::{
    CapSet,
    Capability::{self, CAP_BPF, CAP_NET_ADMIN, CAP_PERFMON, CAP_SYS_ADMIN},
};

pub(crate) fn missing_capabilities() -> Vec<String> {
    // If the capabilities cannot be read, the kernel decides.
    let has = |capability| caps::has_cap(None, CapSet::Effective, capability).unwrap_or(true);
    // CAP_SYS_ADMIN includes CAP_BPF and CAP_PERFMON.
    let granted = |needed| has(needed) || (needed != CAP_NET_ADMIN && has(CAP_SYS_ADMIN));
    let needed = [CAP_BPF, CAP_PERFMON, CAP_NET_ADMIN];
    needed.iter().filter(|&&needed| !granted(needed)).map(Capability::to_string).collect()
}

pub fn require_privilege() -> Result<()> {
    let missing = missing_capabilities().join(", ");
    ensure!(missing.is_empty(), "this needs root: run it with sudo, or grant {missing}");
    Ok(())
}
