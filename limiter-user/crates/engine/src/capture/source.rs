//! Buffers a file or a pipe in a sliding window, and decompresses it if it is gzipped.

use std::{
    fs::{File, Metadata},
    io::{self, Cursor, ErrorKind, IsTerminal, Read, Seek},
    ops::Range,
    os::fd::AsFd,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Result, ensure};
use flate2::read::MultiGzDecoder;

use super::{input::Input, link::ETHERNET_HEADER};

/// The window is small enough that bytes are still in the CPU's cache when they are parsed.
const WINDOW: usize = 128 << 10;
/// Space before the window, so that an Ethernet header can be put in front of any packet.
const HEADROOM: usize = ETHERNET_HEADER;
const GZIP: [u8; 2] = [0x1f, 0x8b];

pub(super) struct Source {
    pub metadata: Metadata,
    /// This handle shares its position with `stream`, which gives the progress.
    file: File,
    stream: Box<dyn Read>,
    pub buffer: Vec<u8>,
    /// The part of `buffer` that is read and not yet taken.
    start: usize,
    end: usize,
    /// Whether the gzip stream stopped before its end.
    gzip_truncated: bool,
    pub interrupted: Arc<AtomicBool>,
}

impl Source {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(File::open(path)?)
    }

    pub fn stdin() -> Result<Self> {
        ensure!(!io::stdin().is_terminal(), "it is a terminal; pipe a capture in, or name a file");
        Self::new(io::stdin().as_fd().try_clone_to_owned()?.into())
    }

    fn new(file: File) -> Result<Self> {
        let mut magic = Vec::new();
        (&file).take(GZIP.len() as u64).read_to_end(&mut magic)?;
        let gzipped = magic == GZIP;
        let interrupted = Arc::<AtomicBool>::default();
        let whole = Cursor::new(magic).chain(Input::new(file.try_clone()?, interrupted.clone()));
        Ok(Self {
            metadata: file.metadata()?,
            file,
            stream: if gzipped { Box::new(MultiGzDecoder::new(whole)) } else { Box::new(whole) },
            buffer: vec![0; HEADROOM + WINDOW],
            start: HEADROOM,
            end: HEADROOM,
            gzip_truncated: false,
            interrupted,
        })
    }

    /// Brings `length` bytes into [`Self::rest`], unless the stream ends first.
    #[inline(always)]
    pub fn fill(&mut self, length: usize) -> io::Result<bool> {
        if self.end - self.start >= length { Ok(true) } else { self.slide(length) }
    }

    #[cold]
    fn slide(&mut self, length: usize) -> io::Result<bool> {
        self.buffer.copy_within(self.start..self.end, HEADROOM);
        (self.start, self.end) = (HEADROOM, HEADROOM + self.end - self.start);
        if self.buffer.len() < HEADROOM + length {
            self.buffer.reserve_exact(HEADROOM + length - self.buffer.len());
            self.buffer.resize(HEADROOM + length, 0);
        }
        while self.end - self.start < length {
            match self.stream.read(&mut self.buffer[self.end..]) {
                Ok(0) => return Ok(false),
                Ok(read) => self.end += read,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    self.gzip_truncated = true;
                    return Ok(false);
                }
                Err(error) => return Err(error),
            }
        }
        Ok(true)
    }

    #[inline(always)]
    pub fn rest(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Moves past bytes that have been filled. They stay in place until the next fill.
    #[inline(always)]
    pub fn take(&mut self, length: usize) -> Range<usize> {
        self.start += length;
        self.start - length..self.start
    }

    #[inline(always)]
    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        &self.buffer[range]
    }

    /// After the end, returns true if the stream stopped within a block and was not interrupted.
    pub fn is_cut_short(&self) -> bool {
        (self.gzip_truncated || !self.rest().is_empty()) && !self.interrupted.load(Relaxed)
    }

    pub fn progress(&self) -> Option<f64> {
        let size = Some(self.metadata.len()).filter(|&size| self.metadata.is_file() && size > 0)?;
        Some(((&self.file).stream_position().ok()? as f64 / size as f64).min(1.0))
    }
}
