//! The XDP program named by `--before`, which limiter tail-calls for each packet that it passes.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use aya::programs::{ProgramInfo, ProgramType};

use super::{Generation, map::Map, sys};

pub struct Successor {
    pin: PathBuf,
    pub fd: OwnedFd,
}

impl Successor {
    pub fn open(pin: &Path) -> Result<Self> {
        let path = pin.display();
        let fd = sys::open(pin).with_context(|| {
            format!("cannot open {path} to run before it; pin an XDP program there, as `bpftool prog pin` does")
        })?;
        // The information call also succeeds on a map or a link, and aya would misread its answer.
        let kind = std::fs::read_link(format!("/proc/self/fd/{}", fd.as_raw_fd()))?;
        ensure!(
            kind == Path::new("anon_inode:bpf-prog"),
            "{path} is a map or a link; name a program's pin"
        );
        ensure!(
            ProgramInfo::from_pin(pin)?.program_type() == ProgramType::Xdp.into(),
            "{path} is not an XDP program; if libxdp loaded it as a part of its dispatcher, \
             load it again with LIBXDP_SKIP_DISPATCHER=1"
        );
        Ok(Self { pin: pin.into(), fd })
    }

    /// Stores this program in the tail-call `array` of a loaded program. Returns false if the kernel
    /// finds the two programs incompatible.
    pub(super) fn follow(&self, array: &Map<u32, u32>) -> Result<bool> {
        match array.set(0, &(self.fd.as_raw_fd() as u32)) {
            Ok(()) => Ok(true),
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(false),
            Err(error) => Err(self.unfit().context(error)),
        }
    }

    pub(super) fn unfit(&self) -> anyhow::Error {
        anyhow!(
            "the kernel will not hand packets to {}; it must be a plain XDP program, \
             not one for a device or a map, nor libxdp's dispatcher",
            self.pin.display()
        )
    }
}

impl Generation {
    /// Returns the name and id of the program that this generation tail-calls.
    pub fn successor(&self) -> Option<(String, u32)> {
        let info = ProgramInfo::from_pin(self.directory().join("successor")).ok()?;
        Some((String::from_utf8_lossy(info.name()).into_owned(), info.id()))
    }
}
