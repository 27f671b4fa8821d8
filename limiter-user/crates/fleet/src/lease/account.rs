//! What one member has of one budget, and what it has yet to give back.

use serde::{Deserialize, Serialize};

use super::{Serial, Share};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// Until the lease expires. It covers the fallback.
    pub share: Share,
    /// From then on.
    pub fallback: Share,
}

impl Grant {
    pub fn covers(self, other: Self) -> bool {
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
pub struct Account {
    pub grant: Grant,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) cut: Option<Cut>,
}

/// A larger grant that the member may still be using.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Cut {
    pub from: Grant,
    /// The lease that made the cut.
    pub serial: Serial,
    /// When the leases before that one have run out, on this allocator's clock.
    #[serde(skip)]
    pub due: u64,
}

impl Account {
    /// The most that the member can have in force, now or later.
    pub fn held(&self) -> Share {
        self.cut.map_or(self.grant.share, |cut| cut.from.share.at_least(self.grant.share))
    }

    /// Changes the grant. Whatever that takes away stays held until it is settled.
    pub(super) fn regrant(&mut self, grant: Grant, serial: Serial, due: u64) {
        if !grant.covers(self.grant) {
            let from = self.cut.map_or(self.grant, |cut| cut.from.at_least(self.grant));
            self.cut = Some(Cut { from, serial, due });
        }
        self.grant = grant;
    }

    /// Frees what has run out by `now`, and what the member has given up: it has `enforced` some
    /// lease, and `keeps` no more than this besides.
    pub(super) fn settle(&mut self, now: u64, lapsed: bool, enforced: Serial, keeps: Share) {
        if lapsed {
            self.grant.lapse();
        }
        let Some(cut) = &mut self.cut else { return };
        if enforced >= cut.serial {
            cut.from = cut.from.at_most(keeps);
        }
        if enforced >= cut.serial || now >= cut.due {
            cut.from.lapse();
        }
        if self.grant.covers(cut.from) {
            self.cut = None;
        }
    }

    /// Whether a cut is on its way. One at a time, or an answer might never be to the latest.
    pub(super) fn awaits_answer(&self, now: u64, enforced: Serial) -> bool {
        self.cut.is_some_and(|cut| enforced < cut.serial && now < cut.due)
    }

    /// What the member should have given back by now, and has not.
    pub(super) fn overdue(&self, now: u64) -> Share {
        let late = self.cut.is_some_and(|cut| now >= cut.due);
        if late { self.held().less(self.grant.share) } else { Share::NONE }
    }
}
