//! All of a policy's meters, and how they go on from an earlier policy's.

use std::collections::BTreeMap;

use limiter_common::abi::{ExpiringMeter, MAX_RULES, Meter, Meters};

use super::{
    Buckets, Cap, Gauge, Manifest, Moment, Placed, Share, Terms, Varies, lease::empty, quota,
};

/// By rule_index.
pub type Schedules = BTreeMap<usize, ExpiringMeter>;

#[derive(Clone)]
pub struct Metering {
    pub meters: Box<Meters>,
    /// For the limits that vary. Their `meters` then say only what the policy says.
    pub terms: Schedules,
}

impl Default for Metering {
    fn default() -> Self {
        Self { meters: bytemuck::zeroed_box(), terms: Schedules::new() }
    }
}

impl Metering {
    /// Each limit's line goes on from where the `earlier` one stands. A fleet's limit that is new
    /// starts empty, on its fallback, and admits nothing before `closed_until`.
    pub fn new(
        manifest: &Manifest,
        earlier: Option<(&Manifest, &Self)>,
        at: Moment,
        closed_until: Option<u64>,
    ) -> Self {
        let mut metering = Self::default();
        for (rule, buckets) in manifest.limits() {
            let before = earlier
                .and_then(|(manifest, metering)| Some((manifest.limit(buckets.id)?.0, metering)));
            let old = before.map(|(rule, metering)| metering.in_force(rule, at.now));
            let meter = placed_meter(manifest, rule, buckets, buckets.gauge.meter(old, at));
            metering.meters[rule.rule_index()] = meter;

            let Some(varies) = &rule.varies else { continue };
            let held = before.and_then(|(rule, metering)| {
                Some((rule.varies.as_ref()?, metering.terms.get(&rule.rule_index())?))
            });
            let term = match (varies, held) {
                (Varies::Calendar(calendar), Some((was, term))) if was == varies => {
                    quota::renew(calendar, &meter, term, at)
                }
                (Varies::Calendar(calendar), _) => quota::first(calendar, &meter, at),
                (Varies::Adaptive { .. }, _) => {
                    let ceiling = Share::of(buckets.gauge.rate, buckets.gauge.burst);
                    let terms = match held {
                        Some((Varies::Adaptive { .. }, term)) => Terms::of(term),
                        _ => Terms { share: ceiling, asked: 0, expiry: 0, fallback: None },
                    };
                    // A new one starts full, as any limit of the host's own does.
                    let old = old.copied().unwrap_or(Meter { base: 1, ..meter });
                    within(Terms { fallback: Some(ceiling), ..terms }, buckets)
                        .term(&meter, &old, at.now)
                }
                (&Varies::Leased(fallback), _) => {
                    let terms = match held {
                        Some((was, term)) if was == varies => Terms::of(term),
                        Some((Varies::Leased(_), term)) => Terms { fallback, ..Terms::of(term) },
                        _ => {
                            let expiry = closed_until.unwrap_or(0);
                            Terms { share: Share::default(), asked: 0, expiry, fallback }
                        }
                    };
                    let old = old.copied().unwrap_or_else(|| empty(&meter, at.now));
                    within(terms, buckets).term(&meter, &old, at.now)
                }
            };
            metering.terms.insert(rule.rule_index(), term);
        }
        metering
    }

    pub fn in_force(&self, rule: &Placed, now: u64) -> &Meter {
        self.terms
            .get(&rule.rule_index())
            .map_or(&self.meters[rule.rule_index()], |term| term.at(now))
    }

    /// The terms that put a lease on this rule, and on its parts. Empty if it takes none.
    pub fn lease(&self, manifest: &Manifest, name: &str, terms: &Terms, now: u64) -> Schedules {
        let leased = manifest.limits().filter(|(rule, _)| {
            rule.varies.as_ref().is_some_and(Varies::takes_terms)
                && manifest.whole(rule).name.as_str() == name
        });
        let term = |(rule, buckets): (&Placed, &Buckets)| {
            let Gauge { rate, cost, .. } = buckets.gauge;
            let part = |share: Share| share.part(rule.percent, rate.unit, cost);
            let terms =
                Terms { share: part(terms.share), fallback: terms.fallback.map(part), ..*terms };
            let (whole, old) = (&self.meters[rule.rule_index()], self.in_force(rule, now));
            (rule.rule_index(), within(terms, buckets).term(whole, old, now))
        };
        leased.map(term).collect()
    }

    /// The terms of the quotas whose periods have turned.
    pub fn turn(&self, manifest: &Manifest, at: Moment) -> Schedules {
        let turned = |rule: &Placed| {
            let Some(Varies::Calendar(calendar)) = &rule.varies else { return None };
            let old = self.terms.get(&rule.rule_index()).filter(|term| term.ends <= at.now)?;
            Some((
                rule.rule_index(),
                quota::renew(calendar, &self.meters[rule.rule_index()], old, at),
            ))
        };
        manifest.rules.iter().filter_map(turned).collect()
    }

    /// Lifts each line to where the earlier one stands, once the earlier program has stopped. A
    /// faster line ran ahead during the swap, and the buckets that it touched would owe the gap.
    pub fn catch_up(&mut self, manifest: &Manifest, earlier: (&Manifest, &Self), now: u64) {
        for (rule, buckets) in manifest.limits().filter(|(rule, _)| rule.varies.is_none()) {
            if let Some((before, _)) = earlier.0.limit(buckets.id) {
                let (old, meter) =
                    (earlier.1.in_force(before, now), &mut self.meters[rule.rule_index()]);
                if meter.window == 0 {
                    meter.base +=
                        old.bounds(now).virtual_now.saturating_sub(meter.bounds(now).virtual_now);
                }
            }
        }
    }

    /// The limits whose bursts are smaller than they were in any of `earlier`. A share needs no
    /// cap, since its ceiling stays where it was.
    pub fn caps(
        &self,
        manifest: &Manifest,
        earlier: &[&Manifest],
        now: u64,
    ) -> Vec<(Buckets, Cap)> {
        let shrank = |new: &Buckets| {
            let mut before = earlier.iter().filter_map(|old| old.limit(new.id));
            before.any(|(_, old)| old.gauge.burst > new.gauge.burst)
        };
        let shrunk = manifest.limits().filter(|(rule, new)| rule.varies.is_none() && shrank(new));
        shrunk
            .map(|(rule, buckets)| (*buckets, Cap::new(self.meters[rule.rule_index()], now)))
            .collect()
    }
}

fn within(terms: Terms, buckets: &Buckets) -> Terms {
    let within = |share: Share| share.within(Share::of(buckets.gauge.rate, buckets.gauge.burst));
    Terms { share: within(terms.share), fallback: terms.fallback.map(within), ..terms }
}

/// Adds what a meter takes from its rule's place among the others.
fn placed_meter(manifest: &Manifest, rule: &Placed, buckets: &Buckets, meter: Meter) -> Meter {
    let parent = rule.borrows_from.as_ref().and_then(|name| manifest.rule(name.as_str()));
    Meter {
        stride: buckets.stride(),
        headroom: rule.headroom.unwrap_or(0) * meter.token,
        parent: parent.map_or(MAX_RULES, Placed::rule_index) as u32,
        // A child's own debt says nothing of when it can borrow.
        pace: if parent.is_some() { 0 } else { meter.pace },
        ..meter
    }
}
