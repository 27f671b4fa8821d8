//! The frame as the driver hands it over: one buffer, or several.
#![allow(unsafe_code)]

use aya_ebpf::{
    helpers::generated::{bpf_xdp_get_buff_len, bpf_xdp_load_bytes},
    programs::XdpContext,
};
use limiter_common::{frame::Frame, opaque::opaque, packet::MAX_READ};

use crate::maps;

/// A first buffer shorter than this, which holds all that its headers claim, is taken for the whole
/// frame. Only padding can lie beyond it, so this is done only where no rule counts bytes.
const SURELY_WHOLE: usize = 1024;

/// The first buffer, read in place.
pub struct Linear<'a> {
    context: &'a XdpContext,
    start: usize,
    end: usize,
    /// Whether some rule counts bytes.
    exact: bool,
}

impl<'a> Linear<'a> {
    #[inline(always)]
    pub fn new(context: &'a XdpContext, exact: bool) -> Self {
        Self { context, start: context.data(), end: context.data_end(), exact }
    }

    #[inline(always)]
    fn total(&self) -> usize {
        // SAFETY: the context is the one that the kernel passed in.
        unsafe { bpf_xdp_get_buff_len(self.context.ctx) as usize }
    }

    /// A copy of the headers, if some may lie past the first buffer. At large MTUs there are
    /// drivers that leave that buffer empty.
    #[inline(always)]
    pub fn gather(&self) -> Option<Gathered> {
        let length = self.total();
        if length <= self.end - self.start {
            return None;
        }
        let head = maps::head_buffer()?;
        // Spelled so that the verifier sees a size that is neither zero nor too large.
        let held = opaque(length.wrapping_sub(1)).min(MAX_READ - 1) + 1;
        // SAFETY: `head` has room for `held` bytes.
        let error = unsafe {
            bpf_xdp_load_bytes(self.context.ctx, 0, head.as_mut_ptr().cast(), held as u32)
        };
        (error == 0).then_some(Gathered { head, length })
    }
}

impl Frame for Linear<'_> {
    #[inline(always)]
    fn bytes(&self, offset: usize, length: usize) -> Option<&[u8]> {
        let first = opaque(self.start + offset);
        if opaque(first + length) > self.end {
            return None;
        }
        // SAFETY: the bytes lie between the buffer's start and its end, so not at zero.
        unsafe {
            core::hint::assert_unchecked(first != 0);
            Some(core::slice::from_raw_parts(first as *const u8, length))
        }
    }

    #[inline(always)]
    fn length(&self, expected: usize) -> usize {
        let linear = self.end - self.start;
        if !self.exact && expected <= linear && linear < SURELY_WHOLE {
            linear
        } else {
            self.total()
        }
    }
}

/// The start of a frame, copied out of its buffers.
pub struct Gathered {
    head: &'static [u8; MAX_READ],
    length: usize,
}

impl Frame for Gathered {
    #[inline(always)]
    fn bytes(&self, offset: usize, length: usize) -> Option<&[u8]> {
        let offset = opaque(offset);
        if offset > MAX_READ - length || offset + length > self.length {
            return None;
        }
        self.head.get(offset..)?.get(..length)
    }

    #[inline(always)]
    fn length(&self, _expected: usize) -> usize {
        self.length
    }
}
