//! Appends to a file of the state directory, for state that is too large to rewrite each time.

use std::{fs::File, io::Write, os::unix::fs::OpenOptionsExt};

use anyhow::{Context, Result};

use super::Store;

impl Store {
    /// Returns once `bytes` are on disk. A crash or a failure may leave only some of them there.
    pub fn append(&self, name: &str, bytes: &[u8]) -> Result<()> {
        let path = self.directory.join(name);
        let append = || {
            // `O_NONBLOCK` keeps a FIFO in the file's place from blocking the caller.
            let mut file = File::options()
                .append(true)
                .create(true)
                .custom_flags(libc::O_NONBLOCK)
                .open(&path)?;
            file.write_all(bytes)?;
            file.sync_data()?;
            File::open(&self.directory)?.sync_all()
        };
        append().with_context(|| format!("cannot write {}", path.display()))
    }
}
