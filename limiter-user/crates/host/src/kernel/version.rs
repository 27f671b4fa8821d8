//! Checks that the running kernel can run the XDP program safely.

use std::{fmt, fs, io};

use anyhow::{Result, bail, ensure};
use flate2::read::GzDecoder;
use nix::sys::utsname::{UtsName, uname};

const SOFTIRQ_LOCK: &str = "CONFIG_PREEMPT_RT_NEEDS_BH_LOCK";

/// The major and minor version of the kernel, or of a driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub u32, pub u32);

impl Version {
    const OLDEST: Self = Self(6, 1);

    pub fn running() -> Self {
        Self::parse(&names().release().to_string_lossy())
    }

    pub(crate) fn parse(text: &str) -> Self {
        let mut numbers = text.split(|c: char| !c.is_ascii_digit()).map(str::parse);
        let mut next = || numbers.next().and_then(Result::ok).unwrap_or(0);
        Self(next(), next())
    }

    /// Fails if the running kernel, which has this version, must not load the program.
    pub(crate) fn require(self) -> Result<()> {
        self.require_recent()?;
        Softirqs::running().require_exclusive()
    }

    pub(crate) fn require_recent(self) -> Result<()> {
        let oldest = Self::OLDEST;
        ensure!(self >= oldest, "this is Linux {self}, and limiter needs {oldest} or later");
        Ok(())
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// Whether two runs of an XDP program can interleave on one CPU, and so share its scratch memory.
///
/// XDP always runs with bottom halves disabled. An ordinary kernel cannot preempt such a section.
/// PREEMPT_RT can, and keeps other such sections off the CPU only by a lock that is optional from
/// Linux 6.18, and from 6.17 with the real-time patch set.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Softirqs {
    Exclusive,
    Interleaved,
    /// The lock is optional in this kernel, and its configuration cannot be read.
    Unknown,
}

impl Softirqs {
    pub(crate) const REMEDY: &str =
        "boot a kernel without PREEMPT_RT, or one built with CONFIG_PREEMPT_RT_NEEDS_BH_LOCK=y";

    pub(crate) fn running() -> Self {
        let names = names();
        let release = names.release().to_string_lossy();
        Self::of(&release, &names.version().to_string_lossy(), || {
            let in_proc = fs::File::open("/proc/config.gz");
            let in_proc = in_proc.and_then(|file| io::read_to_string(GzDecoder::new(file)));
            in_proc.or_else(|_| fs::read_to_string(format!("/boot/config-{release}"))).ok()
        })
    }

    /// `release` and `build` are what `uname -r` and `uname -v` print.
    fn of(release: &str, build: &str, read_config: impl FnOnce() -> Option<String>) -> Self {
        let optional_from = if release.contains("-rt") { Version(6, 17) } else { Version(6, 18) };
        if !build.contains("PREEMPT_RT") || Version::parse(release) < optional_from {
            return Self::Exclusive;
        }
        let enabled = |line: &str| line.strip_prefix(SOFTIRQ_LOCK) == Some("=y");
        match read_config() {
            Some(config) if config.lines().any(enabled) => Self::Exclusive,
            Some(_) => Self::Interleaved,
            None => Self::Unknown,
        }
    }

    /// Returns why the program must not be loaded, if it must not.
    pub(crate) fn danger(self) -> Option<String> {
        let reason = match self {
            Self::Exclusive => return None,
            Self::Interleaved => format!("it was built without {SOFTIRQ_LOCK}"),
            Self::Unknown => format!(
                "neither /proc/config.gz nor /boot/config-* shows that it has {SOFTIRQ_LOCK}"
            ),
        };
        Some(format!(
            "this PREEMPT_RT kernel may interrupt one packet to process another on the same CPU, \
             which would corrupt both verdicts: {reason}"
        ))
    }

    fn require_exclusive(self) -> Result<()> {
        let Some(danger) = self.danger() else { return Ok(()) };
        bail!("{danger}; {}", Self::REMEDY)
    }
}

fn names() -> UtsName {
    uname().expect("Linux has uname")
}

#[cfg(test)]
mod tests {
    use super::{Softirqs::*, *};

    #[test]
    fn only_a_real_time_kernel_that_may_lack_the_softirq_lock_is_refused() {
        let with = Some("CONFIG_PREEMPT_RT=y\nCONFIG_PREEMPT_RT_NEEDS_BH_LOCK=y\n");
        let without = Some("CONFIG_PREEMPT_RT=y\n# CONFIG_PREEMPT_RT_NEEDS_BH_LOCK is not set\n");
        for (release, model, config, expected) in [
            ("6.18.3", "PREEMPT_DYNAMIC", None, Exclusive),
            ("6.12.48+deb13-rt-amd64", "PREEMPT_RT", None, Exclusive),
            ("6.17.5", "PREEMPT_RT", None, Exclusive),
            ("6.17.5-rt7", "PREEMPT_RT", without, Interleaved),
            ("6.18.3", "PREEMPT_RT", with, Exclusive),
            ("6.18.3", "PREEMPT_RT", without, Interleaved),
            ("7.0.1", "PREEMPT_RT", Some("CONFIG_PREEMPT_RT=y\n"), Interleaved),
            ("7.0.1", "PREEMPT_RT", None, Unknown),
        ] {
            let found =
                Softirqs::of(release, &format!("#1 SMP {model}"), || config.map(Into::into));
            assert_eq!(found, expected, "{release} {model}");
            assert_eq!(found.require_exclusive().is_ok(), expected == Exclusive);
        }
    }
}
