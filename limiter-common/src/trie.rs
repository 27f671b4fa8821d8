//! Maps an address to a small value, in a few steps however many prefixes there are.
//!
//! Each node looks at 32 bits of the address. It covers only the span in which values change, and
//! cuts that span into about as many children as there are changes, so a million scattered
//! prefixes are two or three levels deep.

use bytemuck::{Pod, Zeroable};

use crate::packet::Address;

/// No path is longer. The builder keeps to this by widening deep nodes.
pub const MAX_STEPS: usize = 40;

/// Values fit in this many bits.
pub const VALUE_BITS: u32 = 24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Node {
    low: u32,
    span: u32,
    /// A leaf's value, or a branch's first child.
    inside: u32,
    /// The value outside the span, over a branch flag, the quarter (2 bits) and the shift (5).
    packed: u32,
}

const BRANCH: u32 = 1 << 7;

impl Node {
    /// `inside` where the address's `quarter` is in `low..=high`, and `outside` elsewhere.
    pub fn leaf(quarter: u32, low: u32, high: u32, inside: u32, outside: u32) -> Self {
        Self { low, span: high - low, inside, packed: outside << 8 | quarter << 5 }
    }

    /// Makes `inside` the index of a run of children, each covering `2^shift` of the span.
    pub fn branching(self, shift: u32) -> Self {
        Self { packed: self.packed | BRANCH | shift, ..self }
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
        if offset > node.span {
            return node.packed >> 8;
        }
        if node.packed & BRANCH == 0 {
            return node.inside;
        }
        index = node.inside.wrapping_add(offset >> (node.packed & 0x1f));
    }
    0
}
