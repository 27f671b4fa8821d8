//! The frame as the driver hands it over: one buffer, or several.
#![allow(unsafe_code)]

use aya_ebpf::{
    bindings::xdp_md,
    helpers::generated::{
        bpf_xdp_adjust_head, bpf_xdp_adjust_tail, bpf_xdp_get_buff_len, bpf_xdp_load_bytes,
        bpf_xdp_store_bytes,
    },
    programs::XdpContext,
};
use limiter_common::{
    edit::Edit,
    frame::Frame,
    opaque::opaque,
    packet::{MAX_READ, Packet, Unjudged, parse_for},
};

use crate::{apart::doubted, maps};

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

    /// Whether headers may lie past the first buffer. At large MTUs there are drivers that leave
    /// that buffer empty.
    #[inline(always)]
    pub fn is_split(&self) -> bool {
        self.total() > self.end - self.start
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

/// Parses a copy of the frame's start.
#[inline(always)]
pub fn parse_gathered(context: &XdpContext, packet: &mut Packet) -> Result<(), Unjudged> {
    // SAFETY: the pointer comes from a reference.
    match unsafe { limiter_gather(context.ctx, packet) } {
        0 => Ok(()),
        1 => Err(Unjudged::Exempt),
        _ => Err(Unjudged::Malformed),
    }
}

/// Exported, so that the verifier walks it once and the program's own stack frame is spared it.
#[inline(never)]
#[unsafe(no_mangle)]
unsafe extern "C" fn limiter_gather(context: *mut xdp_md, packet: *mut Packet) -> u32 {
    // SAFETY: the caller passes a reference.
    let (Some(packet), Some(head)) = (unsafe { doubted(packet).as_mut() }, maps::head_buffer())
    else {
        return 2;
    };
    // SAFETY: the context is the one that the kernel passed in.
    let length = unsafe { bpf_xdp_get_buff_len(context) as usize };
    // Spelled so that the verifier sees a size that is neither zero nor too large.
    let held = opaque(length.wrapping_sub(1)).min(MAX_READ - 1) + 1;
    // SAFETY: `head` has room for `held` bytes.
    if unsafe { bpf_xdp_load_bytes(context, 0, head.as_mut_ptr().cast(), held as u32) } != 0 {
        return 2;
    }
    match parse_for(&maps::uses, &Gathered { head, length }, packet) {
        Ok(()) => 0,
        Err(Unjudged::Exempt) => 1,
        Err(Unjudged::Malformed) => 2,
    }
}

/// The start of a frame, copied out of its buffers.
struct Gathered {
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

/// The whole frame, through helpers that find a byte in any of its buffers.
pub struct Buffers(pub *mut xdp_md);

impl Edit for Buffers {
    #[inline(always)]
    fn load(&self, offset: usize, into: &mut [u8]) -> bool {
        let (bytes, length) = (into.as_mut_ptr().cast(), into.len() as u32);
        // SAFETY: the pointer and the length are a slice's, and the kernel checks the offset.
        unsafe { bpf_xdp_load_bytes(self.0, offset as u32, bytes, length) == 0 }
    }

    #[inline(always)]
    fn store(&mut self, offset: usize, from: &[u8]) -> bool {
        let (bytes, length) = (from.as_ptr().cast_mut().cast(), from.len() as u32);
        // SAFETY: as above, and the helper only reads through the pointer.
        unsafe { bpf_xdp_store_bytes(self.0, offset as u32, bytes, length) == 0 }
    }

    /// It grows at its head, where XDP promises room. A veth leaves next to none at the tail.
    #[inline(always)]
    fn resize(&mut self, length: usize) -> bool {
        // SAFETY: the verifier refuses any later use of a pointer into the frame.
        unsafe {
            match length as i32 - bpf_xdp_get_buff_len(self.0) as i32 {
                growth @ 1.. => bpf_xdp_adjust_head(self.0, -growth) == 0,
                growth => bpf_xdp_adjust_tail(self.0, growth) == 0,
            }
        }
    }
}
