//! What limiter needs of any host: a kernel, privileges, and somewhere to pin.

use std::path::PathBuf;

use super::{advice, good, lacking, sysctl};
use crate::{
    kernel::{Footing, Pins, Version, missing_capabilities, possible_cpus},
    report::Finding,
};

#[derive(Clone, Debug)]
pub struct Host {
    pub version: Version,
    pub cpus: u32,
    pub page_size: u32,
    pub missing_capabilities: Vec<&'static str>,
    pub pin_dir: PathBuf,
    pub footing: Footing,
    /// These settings exist only in the host's first network namespace.
    pub jit: Option<u32>,
    pub jit_hardening: Option<u32>,
}

impl Host {
    pub fn read(pins: &Pins) -> Self {
        let page_size = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE).ok().flatten();
        Self {
            version: Version::running(),
            cpus: possible_cpus().unwrap_or(1),
            page_size: page_size.unwrap_or(4096) as u32,
            missing_capabilities: missing_capabilities(),
            pin_dir: pins.root().into(),
            footing: pins.footing(),
            jit: sysctl("net.core.bpf_jit_enable"),
            jit_hardening: sysctl("net.core.bpf_jit_harden"),
        }
    }

    pub fn findings(&self) -> Vec<Finding> {
        [self.kernel(), self.privilege(), self.bpffs()].into_iter().chain(self.jit()).collect()
    }

    fn kernel(&self) -> Finding {
        match self.version.require() {
            Ok(()) => good("kernel", format!("Linux {} is new enough", self.version)),
            Err(why) => lacking(
                "kernel",
                why.to_string(),
                "install a newer kernel and reboot: Debian 12 and Ubuntu 24.04 have one, and \
                 Ubuntu 22.04 gets it from `apt-get install linux-generic-hwe-22.04`",
            ),
        }
    }

    fn privilege(&self) -> Finding {
        match self.missing_capabilities.join(", ").as_str() {
            "" => good("privilege", "this user may load and attach programs"),
            missing => lacking(
                "privilege",
                format!("this user may not load programs, for lack of {missing}"),
                "run `sudo limiter doctor`",
            ),
        }
    }

    fn bpffs(&self) -> Finding {
        let directory = self.pin_dir.display();
        match self.footing {
            Footing::Mounted => good("bpffs", format!("{directory} is in a BPF file system")),
            Footing::Mountable => advice(
                "bpffs",
                "no BPF file system is mounted, so `run` will mount one, which takes CAP_SYS_ADMIN",
                "or run `mount -t bpf bpf /sys/fs/bpf`",
            ),
            Footing::Elsewhere => {
                let parent = self.pin_dir.parent().unwrap_or(&self.pin_dir).display();
                lacking(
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
            (0, _) => lacking(
                "jit",
                "BPF programs are interpreted, which is slow",
                "run `sysctl -w net.core.bpf_jit_enable=1`",
            ),
            (_, Some(2)) => advice(
                "jit",
                "BPF programs are compiled with their constants blinded, which is slower",
                "`sysctl -w net.core.bpf_jit_harden=1` does that only to unprivileged users' programs",
            ),
            _ => good("jit", "BPF programs are compiled"),
        })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::report::Health;

    pub fn debian() -> Host {
        Host {
            version: Version(6, 1),
            cpus: 4,
            page_size: 4096,
            missing_capabilities: Vec::new(),
            pin_dir: "/sys/fs/bpf/limiter".into(),
            footing: Footing::Mounted,
            jit: Some(1),
            jit_hardening: Some(0),
        }
    }

    #[test]
    fn each_lack_is_one_finding_with_its_command() {
        assert!(debian().findings().iter().all(|finding| finding.remedy.is_none()));
        let elsewhere =
            Host { footing: Footing::Elsewhere, pin_dir: "/srv/bpf/a".into(), ..debian() };
        for (host, health, command) in [
            (
                Host { version: Version(5, 15), ..debian() },
                Health::Lacking,
                "apt-get install linux",
            ),
            (Host { missing_capabilities: vec!["CAP_BPF"], ..debian() }, Health::Lacking, "sudo"),
            (Host { footing: Footing::Mountable, ..debian() }, Health::Good, "bpf /sys/fs/bpf`"),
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
