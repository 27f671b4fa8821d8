//! Changes to a frame that goes on its way.

use crate::{frame::Frame, packet::Packet};

/// A frame that can be rewritten. Each method tells whether it succeeded.
pub trait Edit {
    fn load(&self, offset: usize, into: &mut [u8]) -> bool;
    fn store(&mut self, offset: usize, from: &[u8]) -> bool;
    /// Its bytes may move.
    fn resize(&mut self, length: usize) -> bool;
}

/// A frame that goes nowhere, so that changes to it can be forgotten. What a capture cut off it
/// reads as zeros.
pub(crate) struct Unsent<'a, F: ?Sized>(pub &'a F);

impl<F: Frame + ?Sized> Edit for Unsent<'_, F> {
    fn load(&self, offset: usize, into: &mut [u8]) -> bool {
        match self.0.bytes(offset, into.len()) {
            Some(bytes) => into.copy_from_slice(bytes),
            None => into.fill(0),
        }
        true
    }

    fn store(&mut self, _offset: usize, _from: &[u8]) -> bool {
        true
    }

    fn resize(&mut self, _length: usize) -> bool {
        true
    }
}

/// Sets the DSCP, and leaves the two ECN bits beside it alone.
#[inline(always)]
pub fn set_dscp(frame: &mut impl Edit, packet: &Packet, dscp: u8) -> bool {
    const CHECKSUM: usize = 5;
    let (network, mut header) = (usize::from(packet.inner.network), [0_u16; CHECKSUM + 1]);
    if !frame.load(network, bytemuck::must_cast_slice_mut(&mut header)) {
        return false;
    }
    let shift = if packet.family() == 0 { 2 } else { 6 };
    let old = u16::from_be(header[0]);
    let new = old & !(0x3f << shift) | u16::from(dscp) << shift;
    header[0] = new.to_be();
    if packet.family() == 0 {
        // Updated and not made afresh, so that a damaged header stays damaged (RFC 1624).
        let sum = u64::from(!u16::from_be(header[CHECKSUM])) + u64::from(!old) + u64::from(new);
        header[CHECKSUM] = (checksum(sum) as u16).to_be();
    }
    frame.store(network, bytemuck::must_cast_slice(&header))
}

/// The Internet checksum of words that add up to `sum`, which is under 2^40.
#[inline(always)]
pub(crate) fn checksum(sum: u64) -> u32 {
    let fold = |sum: u64| (sum >> 16) + (sum & 0xffff);
    u32::from(!(fold(fold(fold(sum))) as u16))
}
