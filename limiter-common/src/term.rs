//! Meters that change while the program runs: a fleet's leases, and a calendar's windows.

use bytemuck::{Pod, Zeroable};

use crate::{bucket::Meter, opaque::at};

/// A meter for now, and the one that takes over with no help from user space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
#[repr(C)]
pub struct Term {
    pub ends: u64,
    /// What a lease was made from. Only user space reads this.
    pub record: [u64; 7],
    pub during: Meter,
    pub after: Meter,
}

impl Term {
    #[inline(always)]
    pub fn at(&self, now: u64) -> &Meter {
        if now < self.ends { &self.during } else { &self.after }
    }
}

/// One limit's terms. User space fills the next and then moves `current` on, so that no packet
/// reads half of one.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Schedule {
    pub current: u64,
    pub _padding: [u64; 7],
    pub terms: [Term; Schedule::TERMS],
}

impl Schedule {
    pub const TERMS: usize = 4;

    #[inline(always)]
    pub fn term(&self) -> &Term {
        at(&self.terms, self.current as usize)
    }
}
