//! Builds the address trie that [`limiter_common::classify::trie`] walks.

use std::net::IpAddr;

use limiter_common::abi::{
    Address,
    trie::{BITMAP_BITS, Node},
};
use limiter_policy::{Addresses, Prefix, Ranges};

pub const MAX_BYTES: usize = 512 << 20;
/// A branch with this many children gets a bitmap.
const WIDE: u32 = 1 << 14;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const BOTH: [Self; 2] = [Self::V4, Self::V6];

    pub fn of(address: IpAddr) -> Self {
        if address.is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// Returns this family's ranges as trie keys.
    pub fn spans(self, addresses: &Addresses) -> Box<dyn Iterator<Item = (u128, u128)> + '_> {
        let widen = |&(low, high): &(u32, u32)| {
            (u128::from(low) << 96, u128::from(high) << 96 | u128::MAX >> 32)
        };
        match self {
            Self::V4 => Box::new(addresses.v4.spans().iter().map(widen)),
            Self::V6 => Box::new(addresses.v6.spans().iter().copied()),
        }
    }

    /// Converts the [`halves`] of a trie key back to an address.
    pub fn address(self, [high, low]: Address) -> IpAddr {
        match self {
            Self::V4 => IpAddr::V4(((high >> 32) as u32).into()),
            Self::V6 => IpAddr::V6((u128::from(high) << 64 | u128::from(low)).into()),
        }
    }
}

/// Returns an address as a trie key, in which IPv4 fills the top 32 bits.
pub fn key(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(v4) => u128::from(v4.to_bits()) << 96,
        IpAddr::V6(v6) => v6.to_bits(),
    }
}

/// Returns a prefix's first and last keys.
pub fn span(prefix: Prefix) -> (u128, u128) {
    let first = key(prefix.network());
    (first, first | u128::MAX.unbounded_shr(prefix.length().into()))
}

pub fn halves(key: u128) -> Address {
    [(key >> 64) as u64, key as u64]
}

/// Gives `value` to the keys from `start` up to the next step.
#[derive(Clone, Copy, Debug)]
pub struct Step {
    pub start: u128,
    pub value: u32,
}

/// Returns the steps of a function that is one inside `ranges`, and zero outside.
pub fn membership(ranges: &Ranges<u128>) -> Vec<Step> {
    let edges = ranges
        .spans()
        .iter()
        .flat_map(|&(low, high)| [Some((low, 1)), high.checked_add(1).map(|after| (after, 0))]);
    let outside = (!ranges.contains(0)).then_some((0, 0));
    [outside]
        .into_iter()
        .chain(edges)
        .flatten()
        .map(|(start, value)| Step { start, value })
        .collect()
}

/// Writes `nodes[root]` and appends the nodes under it. `steps` are sorted, and the first starts at
/// zero. Returns `None` if the nodes would outgrow [`MAX_BYTES`].
pub fn build(nodes: &mut Vec<Node>, root: usize, steps: &[Step]) -> Option<()> {
    grow(nodes, root, steps, Region { last: u128::MAX, quarter: 0, depth: 0 })
}

/// The keys that reach a node. They agree in all the 32-bit quarters before this one.
#[derive(Clone, Copy)]
struct Region {
    last: u128,
    quarter: u32,
    /// The number of branches above the node in this quarter.
    depth: u32,
}

/// Builds the subtree at `nodes[at]`. `steps[0]` gives the value of the region's first key, and the
/// other steps start inside the region.
fn grow(nodes: &mut Vec<Node>, at: usize, steps: &[Step], region: Region) -> Option<()> {
    let outside = steps[0].value;
    let (inner, last) = match steps {
        [_, inner @ .., closing] if !inner.is_empty() && closing.value == outside => {
            (inner, closing.start - 1)
        }
        _ => (&steps[1..], region.last),
    };
    let Some(opening) = inner.first() else {
        nodes[at] = Node::leaf(0, 0, u32::MAX, outside, outside);
        return Some(());
    };

    let below = 96 - 32 * region.quarter;
    let finer = (1 << below) - 1;
    let (low, high) = ((opening.start >> below) as u32, (last >> below) as u32);
    if inner.len() == 1 && opening.start & finer == 0 && last & finer == finer {
        nodes[at] = Node::leaf(region.quarter, low, high, opening.value, outside);
        return Some(());
    }

    // A branch gets about one child for each range. Past the second level every branch takes four
    // bits or more, so a quarter is at most nine branches deep, whatever the list.
    let least_bits = if region.depth < 2 { 2 } else { 4 };
    let bits = inner.len().div_ceil(2).next_power_of_two().ilog2().max(least_bits);
    let shift = (u32::BITS - (high - low).leading_zeros()).saturating_sub(bits);
    let children = ((high - low) >> shift) + 1;
    let has_bitmap = children >= WIDE && shift >= BITMAP_BITS;
    let first_child =
        nodes.len() + if has_bitmap { (children << BITMAP_BITS).div_ceil(128) as usize } else { 0 };
    if (first_child + children as usize) * size_of::<Node>() > MAX_BYTES {
        return None;
    }
    nodes.resize(first_child + children as usize, Node::default());
    nodes[at] = Node::leaf(region.quarter, low, high, first_child as u32, outside).branching(shift);
    if has_bitmap {
        nodes[at] = nodes[at].with_bitmap();
        let bit = |key: u128| ((key >> below) as u32 - low) >> (shift - BITMAP_BITS);
        let ends = inner.iter().skip(1).map(|next| next.start - 1).chain([last]);
        for (step, end) in inner.iter().zip(ends).filter(|(step, _)| step.value != outside) {
            for bit in bit(step.start)..=bit(end) {
                let (holder, element, mask) = nodes[at].bitmap_bit(bit);
                bytemuck::must_cast_mut::<Node, [u32; 4]>(&mut nodes[holder as usize])[element] |=
                    mask;
            }
        }
    }

    let shared = opening.start & !(u128::from(u32::MAX) << below | finer);
    let mut rest = steps;
    for child in 0..children {
        let child_low = low + (child << shift);
        let child_high = child_low.saturating_add((1 << shift) - 1).min(high);
        let first = shared | u128::from(child_low) << below;
        let last = shared | u128::from(child_high) << below | finer;
        rest = &rest[rest.iter().take_while(|step| step.start <= first).count() - 1..];
        let within = rest.iter().take_while(|step| step.start <= last).count();
        let region = match child_low == child_high {
            true => Region { last, quarter: region.quarter + 1, depth: 0 },
            false => Region { last, depth: region.depth + 1, ..region },
        };
        grow(nodes, first_child + child as usize, &rest[..within], region)?;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use limiter_common::classify::trie::find;

    use super::*;

    fn agrees_with_binary_search(mut starts: Vec<u128>, rng: &mut fastrand::Rng) {
        starts.push(0);
        starts.sort_unstable();
        starts.dedup();
        // No value is zero, which is what a walk that ran too long returns.
        let steps: Vec<_> =
            starts.into_iter().map(|start| Step { start, value: rng.u32(1..4) }).collect();
        let mut nodes = vec![Node::default()];
        build(&mut nodes, 0, &steps).unwrap();
        for step in &steps {
            for key in
                [step.start, step.start.wrapping_sub(1), step.start.wrapping_add(1), rng.u128(..)]
            {
                let expected = steps[steps.partition_point(|step| step.start <= key) - 1].value;
                assert_eq!(
                    find(0, &halves(key), |index| nodes.get(index as usize)),
                    expected,
                    "{key:032x}"
                );
            }
        }
    }

    #[test]
    fn clustered_lists_of_any_alignment_are_found() {
        let mut rng = fastrand::Rng::with_seed(7);
        for _ in 0..500 {
            let centre = rng.u128(..);
            let starts = (0..rng.usize(..200))
                .map(|_| (centre ^ rng.u128(..) >> rng.u32(..128)) & u128::MAX << rng.u32(..128))
                .collect();
            agrees_with_binary_search(starts, &mut rng);
        }
    }

    #[test]
    fn lists_long_enough_for_a_bitmap_are_found() {
        let mut rng = fastrand::Rng::with_seed(9);
        for (shared, alignment) in [(0, 96), (0, 0), (32, 64), (70, 0)] {
            let starts =
                (0..100_000).map(|_| rng.u128(..) >> shared & u128::MAX << alignment).collect();
            agrees_with_binary_search(starts, &mut rng);
        }
    }

    #[test]
    fn prefixes_nested_at_every_length_stay_within_the_step_limit() {
        let starts = (0..128)
            .flat_map(|bit| [1 << bit, u128::MAX << bit, (u128::MAX / 3) ^ (1 << bit)])
            .collect();
        agrees_with_binary_search(starts, &mut fastrand::Rng::with_seed(8));
    }
}
