//! Mounts a private BPF file system, whose pins are removed with it.

use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use tempfile::TempDir;

/// A bpffs on a temporary directory, unmounted on drop.
#[derive(Debug)]
pub struct Bpffs(TempDir);

impl Bpffs {
    pub fn mount() -> Result<Self> {
        let dir = TempDir::with_prefix("limiter-bpffs-").context("cannot make a mount point")?;
        mount(Some("bpf"), dir.path(), Some("bpf"), MsFlags::empty(), Some("mode=0700"))
            .context("cannot mount a BPF file system, which takes root")?;
        Ok(Self(dir))
    }

    pub fn path(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Bpffs {
    fn drop(&mut self) {
        // The unmount is lazy, so that a file which is still open cannot keep the mount alive.
        let _ = umount2(self.path(), MntFlags::MNT_DETACH);
    }
}
