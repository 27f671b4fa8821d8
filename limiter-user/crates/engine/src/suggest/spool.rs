//! Keeps each packet's parsed headers, so that a capture read once can be walked many times.

use std::{
    io::{self, BufReader, BufWriter, Read, Seek, Write},
    net::IpAddr,
};

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use limiter_common::abi::{Address, Packet};
use tempfile::SpooledTempFile;

use crate::compile::trie::Family;

/// Past this many bytes, the spool moves to an unnamed temporary file.
const IN_MEMORY: usize = 16 << 20;
const BUFFER: usize = 1 << 18;
const NO_ROOM: &str = "cannot keep the capture's headers in a temporary file; set TMPDIR to a \
                       directory with room";

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct SpooledPacket {
    pub packet: Packet,
    /// Nanoseconds since the capture began, shifted left by one. The low bit marks a sent packet.
    stamp: u64,
}

impl SpooledPacket {
    pub fn new(packet: Packet, time: u64, marked_sent: bool) -> Self {
        Self { packet, stamp: time.min(u64::MAX >> 1) << 1 | u64::from(marked_sent) }
    }

    pub fn time(&self) -> u64 {
        self.stamp >> 1
    }

    pub fn marked_sent(&self) -> bool {
        self.stamp & 1 != 0
    }

    pub fn source(&self) -> IpAddr {
        self.address(self.packet.source)
    }

    pub fn destination(&self) -> IpAddr {
        self.address(self.packet.destination)
    }

    fn address(&self, address: Address) -> IpAddr {
        Family::BOTH[self.packet.family()].address(address)
    }
}

pub(super) struct Spool {
    file: BufWriter<SpooledTempFile>,
    length: u64,
}

impl Spool {
    pub fn new() -> Self {
        Self { file: BufWriter::with_capacity(BUFFER, SpooledTempFile::new(IN_MEMORY)), length: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    pub fn push(&mut self, spooled: &SpooledPacket) -> Result<()> {
        self.length += 1;
        self.file.write_all(bytemuck::bytes_of(spooled)).context(NO_ROOM)
    }

    pub fn walk(&mut self, mut visit: impl FnMut(&SpooledPacket)) -> Result<()> {
        let mut walk = || -> io::Result<()> {
            self.file.rewind()?;
            let mut reader = BufReader::with_capacity(BUFFER, self.file.get_mut());
            let mut spooled = SpooledPacket::zeroed();
            for _ in 0..self.length {
                reader.read_exact(bytemuck::bytes_of_mut(&mut spooled))?;
                visit(&spooled);
            }
            Ok(())
        };
        walk().context(NO_ROOM)
    }
}
