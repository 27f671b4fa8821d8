//! A BPF file system of one's own, whose pins go when it does.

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
        // Lazily, so that a file still open in it cannot make the mount outlive its owner.
        let _ = umount2(self.path(), MntFlags::MNT_DETACH);
    }
}
