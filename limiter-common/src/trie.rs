//! Maps an address to a small value, in a few steps however many prefixes there are.
//!
//! Each node looks at 32 bits of the address. It covers only the span in which values change, and
//! cuts that span into about as many children as there are changes, so a million scattered
//! prefixes are two or three levels deep. A branch too large for the processor's caches has a
//! *sieve* before its children: a bitmap that answers for most addresses that are not listed.

use bytemuck::{Pod, Zeroable};

use crate::{opaque::at, packet::Address};

/// No path is longer. The builder keeps to this by widening deep nodes.
pub const MAX_STEPS: usize = 40;

/// Values fit in this many bits.
pub const VALUE_BITS: u32 = 23;

/// A sieve has two to the power of this many bits for each child.
pub const SIEVE_BITS: u32 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Node {
    low: u32,
    span: u32,
    /// A leaf's value, or a branch's first child.
    inside: u32,
    /// The value outside the span, over the two flags, the quarter (2 bits) and the shift (5).
    packed: u32,
}

const BRANCH: u32 = 1 << 7;
const SIEVED: u32 = 1 << 8;

impl Node {
    /// `inside` where the address's `quarter` is in `low..=high`, and `outside` elsewhere.
    pub fn leaf(quarter: u32, low: u32, high: u32, inside: u32, outside: u32) -> Self {
        Self { low, span: high - low, inside, packed: outside << (32 - VALUE_BITS) | quarter << 5 }
    }

    /// Makes `inside` the index of a run of children, each covering `2^shift` of the span.
    pub fn branching(self, shift: u32) -> Self {
        Self { packed: self.packed | BRANCH | shift, ..self }
    }

    /// Says that a sieve lies before the children. A clear bit in it means `outside`.
    pub fn sieved(self) -> Self {
        Self { packed: self.packed | SIEVED, ..self }
    }

    /// Where a bit of the sieve is: the index of a node, one of its four words, and a mask.
    #[inline(always)]
    pub fn sieve_bit(&self, bit: u32) -> (u32, usize, u32) {
        (self.inside.wrapping_sub(1 + bit / 128), (bit / 32) as usize % 4, 1 << (bit % 32))
    }
}

/// Walks down from `root`. A missing node yields zero.
#[inline(always)]
pub fn find<N: core::ops::Deref<Target = Node>>(
    root: u32,
    address: &Address,
    node_at: impl Fn(u32) -> Option<N>,
) -> u32 {
    let mut index = root;
    for _ in 0..MAX_STEPS {
        let Some(node) = node_at(index) else { break };
        let half = if node.packed & 0x40 == 0 { address[0] } else { address[1] };
        let offset = ((half >> (!node.packed & 0x20)) as u32).wrapping_sub(node.low);
        let (outside, shift) = (node.packed >> (32 - VALUE_BITS), node.packed & 0x1f);
        if offset > node.span {
            return outside;
        }
        if node.packed & BRANCH == 0 {
            return node.inside;
        }
        index = node.inside.wrapping_add(offset >> shift);
        if node.packed & SIEVED != 0 {
            let (holder, word, mask) =
                node.sieve_bit(offset.wrapping_shr(shift.wrapping_sub(SIEVE_BITS)));
            let Some(holder) = node_at(holder) else { break };
            if at(bytemuck::must_cast_ref::<Node, [u32; 4]>(&holder), word) & mask == 0 {
                return outside;
            }
        }
    }
    0
}
