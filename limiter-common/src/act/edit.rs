//! Rewrites the bytes of a frame.

use crate::{abi::Packet, parse::Frame};

/// A frame that can be rewritten. Each method returns whether it succeeded.
pub trait Edit {
    fn load(&self, offset: usize, into: &mut [u8]) -> bool;
    fn store(&mut self, offset: usize, from: &[u8]) -> bool;
    /// Changes the frame's length. Its bytes may move.
    fn resize(&mut self, length: usize) -> bool;
}

/// A frame that is sent nowhere, so changes to it are ignored. Bytes that a capture cut off read as
/// zeros.
pub(super) struct Discarded<'a, F: ?Sized>(pub &'a F);

impl<F: Frame + ?Sized> Edit for Discarded<'_, F> {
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
    let shift = if packet.header_family() == 0 { 2 } else { 6 };
    let old = u16::from_be(header[0]);
    let new = old & !(0x3f << shift) | u16::from(dscp) << shift;
    header[0] = new.to_be();
    if packet.header_family() == 0 {
        // The checksum is updated and not recomputed, so a damaged header stays damaged (RFC 1624).
        let sum = u64::from(!u16::from_be(header[CHECKSUM])) + u64::from(!old) + u64::from(new);
        header[CHECKSUM] = (checksum(sum) as u16).to_be();
    }
    frame.store(network, bytemuck::must_cast_slice(&header))
}

/// Returns the Internet checksum of 16-bit words that add up to `sum`, which is under 2^40.
#[inline(always)]
pub(super) fn checksum(sum: u64) -> u32 {
    let fold = |sum: u64| (sum >> 16) + (sum & 0xffff);
    u32::from(!(fold(fold(fold(sum))) as u16))
}
