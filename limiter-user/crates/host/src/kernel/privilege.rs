//! Says plainly what a process lacks, before the kernel says it obscurely.

use anyhow::{Result, ensure};

const NET_ADMIN: u32 = 12;
const SYS_ADMIN: u32 = 21;
const PERFMON: u32 = 38;
const BPF: u32 = 39;

pub fn missing_capabilities() -> Vec<&'static str> {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let effective = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
    // Without /proc, let the kernel be the judge.
    let has = |capability: u32| effective.is_none_or(|held| held >> capability & 1 == 1);
    let needs = [
        ("CAP_BPF", has(BPF) || has(SYS_ADMIN)),
        ("CAP_PERFMON", has(PERFMON) || has(SYS_ADMIN)),
        ("CAP_NET_ADMIN", has(NET_ADMIN)),
    ];
    needs.into_iter().filter(|(_, held)| !held).map(|(name, _)| name).collect()
}

pub fn require_privilege() -> Result<()> {
    let missing = missing_capabilities();
    ensure!(
        missing.is_empty(),
        "this needs root: run it with sudo, or grant {}",
        missing.join(", ")
    );
    Ok(())
}
