//! Tracks one member's part of one budget, including what it has yet to give back.

use serde::{Deserialize, Serialize};

use super::{Serial, Share};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// The share that applies until the lease expires. It is at least the fallback.
    pub share: Share,
    /// The share that applies once the lease has expired.
    pub fallback: Share,
}

impl Grant {
    pub(crate) fn covers(self, other: Self) -> bool {
        self.share.covers(other.share) && self.fallback.covers(other.fallback)
    }

    pub(super) fn at_least(self, other: Self) -> Self {
        Self {
            share: self.share.at_least(other.share),
            fallback: self.fallback.at_least(other.fallback),
        }
    }

    pub(super) fn at_most(self, most: Share) -> Self {
        Self { share: self.share.at_most(most), fallback: self.fallback.at_most(most) }
    }

    fn lapse(&mut self) {
        self.share = self.fallback;
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Allocation {
    pub grant: Grant,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) cut: Option<Cut>,
}

/// A reduction of a grant that has not taken effect for certain. The member may still be using
/// `from`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Cut {
    pub from: Grant,
    /// The serial of the lease that made the cut.
    pub serial: Serial,
    /// When all leases before that one have run out, on this allocator's clock.
    #[serde(skip)]
    pub due: u64,
}

impl Allocation {
    /// Returns the most that the member can have in force, now or later.
    pub(crate) fn held(&self) -> Share {
        self.cut.map_or(self.grant.share, |cut| cut.from.share.at_least(self.grant.share))
    }

    /// Changes the grant. A reduction stays counted as held until [`settle`](Self::settle) frees
    /// it.
    pub(super) fn regrant(&mut self, grant: Grant, serial: Serial, due: u64) {
        if !grant.covers(self.grant) {
            let from = self.cut.map_or(self.grant, |cut| cut.from.at_least(self.grant));
            self.cut = Some(Cut { from, serial, due });
        }
        self.grant = grant;
    }

    /// Frees what has run out by `now`, and what the member has given up. The member says that the
    /// lease `enforced` is in force, and that beyond it, it could fall back on `retained` at most.
    pub(super) fn settle(&mut self, now: u64, lapsed: bool, enforced: Serial, retained: Share) {
        if lapsed {
            self.grant.lapse();
        }
        let Some(cut) = &mut self.cut else { return };
        if enforced >= cut.serial {
            cut.from = cut.from.at_most(retained);
        }
        if enforced >= cut.serial || now >= cut.due {
            cut.from.lapse();
        }
        if self.grant.covers(cut.from) {
            self.cut = None;
        }
    }

    /// Returns true while a cut is unacknowledged. Cuts are made one at a time, since otherwise no
    /// acknowledgement might ever be of the latest one.
    pub(super) fn awaits_acknowledgement(&self, now: u64, enforced: Serial) -> bool {
        self.cut.is_some_and(|cut| enforced < cut.serial && now < cut.due)
    }

    /// Returns what the member should have given back by now, and has not.
    pub(super) fn overdue(&self, now: u64) -> Share {
        let late = self.cut.is_some_and(|cut| now >= cut.due);
        if late { self.held().less(self.grant.share) } else { Share::NONE }
    }
}
