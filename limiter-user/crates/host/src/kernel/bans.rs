//! Gives the manual bans to the kernel, and reads them back.

use std::os::fd::{AsFd, AsRawFd};

use anyhow::{Context, Result};
use limiter_common::trie::Node;
use limiter_engine::compile::{BanTable, Bans};

use super::{
    State, document,
    map::{INNER, MMAPABLE, Map},
};

impl State {
    /// The manual bans, or `None` before any have been set.
    pub fn bans(&self) -> Result<Option<Bans>> {
        let path = self.directory.join("ban-list");
        path.exists().then(|| document::read(&path)).transpose()
    }

    /// Makes sure that the kernel enforces the pinned bans, or the `stored` ones if none are pinned.
    /// Returns how many bans are running.
    pub fn restore_bans(&self, stored: &BanTable, now: u64) -> Result<u64> {
        let mut bans = self.bans()?.unwrap_or_else(|| stored.clone());
        bans.expire(now);
        self.set_bans(&bans).map(|()| bans.0.len() as u64)
    }

    /// A program looks at them only while its switches say that there are any.
    pub fn set_bans(&self, bans: &Bans) -> Result<()> {
        // The list goes first. Should we die between the two, the next start builds the trie.
        document::write(&self.directory.join("ban-list"), bans)?;
        let nodes = bans.nodes();
        let trie = Map::<u32, Node>::array("limiter_bans", nodes.len() as u32, INNER | MMAPABLE)?;
        trie.words()?.write(0, &nodes);
        self.ban_trie
            .set(0, &(trie.as_fd().as_raw_fd() as u32))
            .context("cannot give the bans to the kernel")
    }
}
