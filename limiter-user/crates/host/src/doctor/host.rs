//! Checks what limiter needs on any host: a suitable kernel, privileges, and a BPF file system.

use std::path::PathBuf;

use aya::util::KernelVersion;

use super::{Finding, sysctl};
use crate::kernel::{BpffsStatus, Pins, Softirqs, Version, missing_capabilities, possible_cpus};

#[derive(Clone, Debug)]
pub(super) struct Host {
    pub version: Version,
    /// The upstream release with its patch level, which distributions leave out of `uname -r`.
    pub upstream_release: Option<KernelVersion>,
    pub softirqs: Softirqs,
    pub cpus: u32,
    pub page_size: u32,
    pub missing_capabilities: Vec<String>,
    pub pin_dir: PathBuf,
    pub bpffs_status: BpffsStatus,
    /// The JIT's sysctls are visible only in the initial network namespace.
    pub jit: Option<u32>,
    pub jit_hardening: Option<u32>,
}

impl Host {
    pub fn read(pins: &Pins) -> Self {
        let page_size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten();
        Self {
            version: Version::running(),
            upstream_release: KernelVersion::current().ok(),
            softirqs: Softirqs::running(),
            cpus: possible_cpus().unwrap_or(1),
            page_size: page_size.unwrap_or(4096) as u32,
            missing_capabilities: missing_capabilities(),
            pin_dir: pins.root().into(),
            bpffs_status: pins.bpffs_status(),
            jit: sysctl("net.core.bpf_jit_enable"),
            jit_hardening: sysctl("net.core.bpf_jit_harden"),
        }
    }

    pub fn findings(&self) -> Vec<Finding> {
        [self.kernel(), self.privilege(), self.bpffs()].into_iter().chain(self.jit()).collect()
    }

    fn kernel(&self) -> Finding {
        if let Some(danger) = self.softirqs.danger() {
            return Finding::lacking("kernel", danger, Softirqs::REMEDY);
        }
        match self.version.require_recent() {
            Ok(()) => Finding::good("kernel", format!("Linux {} is new enough", self.version)),
            Err(why) => Finding::lacking(
                "kernel",
                why.to_string(),
                "install a newer kernel and reboot: Debian 12 and Ubuntu 24.04 have one, and \
                 Ubuntu 22.04 gets it from `apt-get install linux-generic-hwe-22.04`",
            ),
        }
    }

    fn privilege(&self) -> Finding {
        match self.missing_capabilities.join(", ").as_str() {
            "" => Finding::good("privilege", "this user may load and attach programs"),
            missing => Finding::lacking(
                "privilege",
                format!("this user cannot load programs without {missing}"),
                "run `sudo limiter doctor`",
            ),
        }
    }

    fn bpffs(&self) -> Finding {
        let directory = self.pin_dir.display();
        match self.bpffs_status {
            BpffsStatus::Mounted => {
                Finding::good("bpffs", format!("{directory} is in a BPF file system"))
            }
            BpffsStatus::Mountable => Finding::advice(
                "bpffs",
                "no BPF file system is mounted, so `run` will mount one, which needs CAP_SYS_ADMIN",
                "or run `mount -t bpf bpf /sys/fs/bpf`",
            ),
            BpffsStatus::Elsewhere => {
                let parent = self.pin_dir.parent().unwrap_or(&self.pin_dir).display();
                Finding::lacking(
                    "bpffs",
                    format!("{directory} is not in a BPF file system"),
                    format!(
                        "give a --pin-dir under /sys/fs/bpf, or, if {parent} is an empty directory, run `mount -t bpf bpf {parent}`"
                    ),
                )
            }
        }
    }

    fn jit(&self) -> Option<Finding> {
        Some(match (self.jit?, self.jit_hardening) {
            (0, _) => Finding::lacking(
                "jit",
                "BPF programs are interpreted, which is slow",
                "run `sysctl -w net.core.bpf_jit_enable=1`",
            ),
            (_, Some(2)) => Finding::advice(
                "jit",
                "BPF programs are compiled with their constants blinded, which is slower",
                "`sysctl -w net.core.bpf_jit_harden=1` does that only to unprivileged users' programs",
            ),
            _ => Finding::good("jit", "BPF programs are compiled"),
        })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::doctor::Health;

    pub(in crate::doctor) fn debian() -> Host {
        Host {
            version: Version(6, 1),
            upstream_release: Some(KernelVersion::new(6, 1, 140)),
            softirqs: Softirqs::Exclusive,
            cpus: 4,
            page_size: 4096,
            missing_capabilities: Vec::new(),
            pin_dir: "/sys/fs/bpf/limiter".into(),
            bpffs_status: BpffsStatus::Mounted,
            jit: Some(1),
            jit_hardening: Some(0),
        }
    }

    #[test]
    fn each_problem_is_one_finding_with_its_remedy() {
        assert!(debian().findings().iter().all(|finding| finding.remedy.is_none()));
        let elsewhere =
            Host { bpffs_status: BpffsStatus::Elsewhere, pin_dir: "/srv/bpf/a".into(), ..debian() };
        for (host, health, command) in [
            (
                Host { version: Version(5, 15), ..debian() },
                Health::Lacking,
                "apt-get install linux",
            ),
            (Host { softirqs: Softirqs::Interleaved, ..debian() }, Health::Lacking, "BH_LOCK=y"),
            (Host { softirqs: Softirqs::Unknown, ..debian() }, Health::Lacking, "/proc/config.gz"),
            (
                Host { missing_capabilities: vec!["CAP_BPF".into()], ..debian() },
                Health::Lacking,
                "sudo",
            ),
            (
                Host { bpffs_status: BpffsStatus::Mountable, ..debian() },
                Health::Good,
                "bpf /sys/fs/bpf`",
            ),
            (elsewhere, Health::Lacking, "`mount -t bpf bpf /srv/bpf`"),
            (Host { jit: Some(0), ..debian() }, Health::Lacking, "bpf_jit_enable=1"),
            (Host { jit_hardening: Some(2), ..debian() }, Health::Good, "bpf_jit_harden=1"),
        ] {
            let mut findings = host.findings();
            findings.retain(|finding| finding.remedy.is_some());
            let [finding] = &findings[..] else { panic!("{findings:?}") };
            assert!(
                finding.health == health && finding.to_string().contains(command),
                "{finding:?}"
            );
        }
    }
}
