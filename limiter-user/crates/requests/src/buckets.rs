//! One allowance's buckets on this host, counted by the same meters as the kernel's.

use std::collections::HashMap;

use limiter_common::{algorithm::MAX_LANES, bucket::Meter, term::Term};
use limiter_engine::compile::{Gauge, Moment, quota};
use limiter_policy::{Calendar, DAY, Limit, SECOND, request::Key};
use serde::{Deserialize, Serialize};

use super::{
    decision::{Room, Standing},
    table::{Debts, Table},
};

/// No allowance remembers anything for longer.
const FORGOTTEN_NS: u64 = 2 * 366 * DAY;

/// What one request asks of a bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bid {
    pub key: Key,
    pub cost: u64,
    /// The nanoseconds that it may be held back.
    pub patience: u64,
}

pub struct Buckets {
    gauge: Gauge,
    meter: Meter,
    quota: Option<(Calendar, Term)>,
    table: Table,
    /// Bids that have been promised room while the fleet's store is asked about their requests.
    held: HashMap<Key, Vec<Bid>>,
}

/// Buckets as they stood at some time by the calendar.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Frozen {
    unix_ns: u64,
    gauge: Gauge,
    calendar: Option<Calendar>,
    level: u64,
    debts: Debts,
}

impl Buckets {
    pub fn new(limit: &Limit, entries: usize, salt: [u64; 2], at: Moment) -> Self {
        let gauge = Gauge::new(limit);
        let table = Table::new(entries, gauge.lanes as usize, salt);
        Self::on(gauge, gauge.meter(None, at), limit.calendar.as_ref(), table, at)
    }

    fn on(gauge: Gauge, meter: Meter, by: Option<&Calendar>, table: Table, at: Moment) -> Self {
        let quota = by.map(|calendar| (calendar.clone(), quota::first(calendar, &meter, at)));
        Self { gauge, meter, quota, table, held: HashMap::new() }
    }

    /// Whether what has been spent here can go on counting under `limit`.
    pub fn can_serve(&self, limit: &Limit) -> bool {
        self.gauge.carry(limit).is_some()
    }

    /// Moves to a limit that it [can serve](Self::can_serve), keeping what is spent up to its burst.
    pub fn serve(&mut self, limit: &Limit, entries: usize, at: Moment) {
        let burst = self.gauge.burst;
        self.adapt(limit, entries, at);
        if self.gauge.burst < burst {
            self.table.cap(self.meter(at.now).bounds(at.now).ceiling);
        }
    }

    /// The same for a passing change. It forgives nothing, since the burst will grow back.
    pub fn adapt(&mut self, limit: &Limit, entries: usize, at: Moment) {
        let Some(gauge) = self.gauge.carry(limit) else { return };
        self.turn(at);
        let earlier = *self.meter(at.now);
        self.meter = gauge.meter(Some(&earlier), at);
        self.quota = limit.calendar.as_ref().map(|calendar| match &self.quota {
            Some((old, term)) if old == calendar => {
                (calendar.clone(), quota::renew(calendar, &self.meter, term, at))
            }
            _ => (calendar.clone(), quota::first(calendar, &self.meter, at)),
        });
        let lanes = gauge.lanes as usize;
        if !self.table.has_shape(entries, lanes) {
            self.table = Table::owing(entries, lanes, &self.table.debts(earlier.horizon(at.now)));
        }
        self.gauge = gauge;
    }

    /// Opens each of a quota's periods that has begun. They differ in length, so none is skipped.
    pub fn turn(&mut self, at: Moment) {
        while let Some((calendar, term)) = &mut self.quota
            && term.ends <= at.now
        {
            let then = Moment { now: term.ends, unix: at.unix_at(term.ends) };
            *term = quota::renew(calendar, &self.meter, term, then);
        }
    }

    fn meter(&self, now: u64) -> &Meter {
        self.quota.as_ref().map_or(&self.meter, |(_, term)| term.at(now))
    }

    /// How the bid would fare behind those that are held. This writes nothing.
    pub fn consider(&self, bid: Bid, now: u64) -> Room {
        let (meter, own) = (self.meter(now), self.table.words(bid.key));
        let mut words = [0; MAX_LANES as usize];
        words[..own.len()].copy_from_slice(own);
        for &held in self.held.get(&bid.key).into_iter().flatten() {
            spend(meter, &mut words, held, now);
        }
        spend(meter, &mut words, bid, now)
    }

    pub fn pay(&mut self, bid: Bid, now: u64) {
        let meter = *self.meter(now);
        spend(&meter, self.table.words_mut(bid.key), bid, now);
    }

    pub fn hold(&mut self, bid: Bid) {
        self.held.entry(bid.key).or_default().push(bid);
    }

    pub fn release(&mut self, bid: Bid) {
        let Some(held) = self.held.get_mut(&bid.key) else { return };
        held.iter().position(|&it| it == bid).map(|place| held.swap_remove(place));
        if held.is_empty() {
            self.held.remove(&bid.key);
        }
    }

    pub fn standing(&self, key: Key, now: u64) -> Standing {
        let (meter, words) = (self.meter(now), self.table.words(key));
        let balance = |seconds: u64| meter.balance(now + seconds * SECOND, |it| words[it as usize]);
        let whole = meter.balance(now, |_| 0);
        let enough = (0..26).map(|power| 1 << power).find(|&it| balance(it) >= whole);
        let (mut soon, mut late) = (0, enough.unwrap_or(FORGOTTEN_NS / SECOND));
        while soon < late {
            let middle = u64::midpoint(soon, late);
            if balance(middle) >= whole { late = middle } else { soon = middle + 1 }
        }
        Standing { remaining: balance(0), whole_in: late }
    }

    pub fn spent(&self, key: Key, now: u64) -> u64 {
        let (meter, words) = (self.meter(now), self.table.words(key));
        meter.balance(now, |_| 0).saturating_sub(meter.balance(now, |it| words[it as usize]))
    }

    /// Makes sure that a key from other buckets owes what it `spent` there, as far as it can here.
    pub fn take_over(&mut self, key: Key, spent: u64, now: u64) {
        while let Some(due @ 1..) = spent.checked_sub(self.spent(key, now))
            && let left @ 1.. = self.standing(key, now).remaining
        {
            self.pay(Bid { key, cost: due.min(left), patience: 0 }, now);
        }
    }

    /// The longest that a debt can last, in nanoseconds.
    pub fn memory(&self) -> u64 {
        let Gauge { rate, burst, .. } = self.gauge;
        (u128::from(burst) * u128::from(rate.period_ns) / u128::from(rate.amount)) as u64
    }

    /// Adds one part of the table to `frozen`, which starts as `None`. Says whether there was one.
    pub fn freeze(&mut self, part: usize, frozen: &mut Option<Frozen>, at: Moment) -> bool {
        self.turn(at);
        let meter = self.meter(at.now);
        let frozen = frozen.get_or_insert_with(|| Frozen {
            unix_ns: at.unix,
            gauge: self.gauge,
            calendar: self.quota.as_ref().map(|(calendar, _)| calendar.clone()),
            level: meter.bounds(at.now).level,
            debts: Debts::default(),
        });
        self.table.gather(part, meter.horizon(at.now), &mut frozen.debts)
    }

    /// A wall clock that has gone back is taken to have stood still.
    pub fn thaw(frozen: &Frozen, entries: usize, at: Moment) -> Self {
        let Frozen { unix_ns, gauge, calendar, level, debts } = frozen;
        let since = at.unix.saturating_sub(*unix_ns).min(FORGOTTEN_NS);
        let then = Moment { now: at.now - since, unix: (at.unix - since).max(*unix_ns) };
        let meter = Meter { base: *level, ..gauge.meter(None, then) };
        let table = Table::owing(entries, gauge.lanes as usize, debts);
        Self::on(*gauge, meter, calendar.as_ref(), table, then)
    }
}

/// A request that has to wait pays as if it came when its wait is over.
fn spend(meter: &Meter, words: &mut [u64], bid: Bid, now: u64) -> Room {
    let word = |lane: u32| words[lane as usize];
    let delay = meter.room_at(now, bid.cost, word).map_or(FORGOTTEN_NS, |time| time - now);
    let stake = meter.stake(now + delay, bid.cost, word);
    match stake.charge.on(word(stake.lane)) {
        Ok(paid) if delay <= bid.patience => {
            words[stake.lane as usize] = paid;
            Room::After(delay)
        }
        _ => Room::NoneFor(delay - bid.patience),
    }
}
