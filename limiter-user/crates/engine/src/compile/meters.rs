//! Makes all of a policy's meters, and continues them from those of an earlier generation.

use std::collections::BTreeMap;

use limiter_common::abi::{ExpiringMeter, MAX_RULES, Meter, Meters};

use super::{
    Buckets, Cap, DynamicRate, LeaseTerms, LoadedRule, Manifest, MeterSpec, Moment, Share,
    lease::empty, quota,
};

/// The expiring meters of a policy, by rule index.
pub type ExpiringMeters = BTreeMap<usize, ExpiringMeter>;

/// All the meters of one generation of the policy.
#[derive(Clone)]
pub struct PolicyMeters {
    pub meters: Box<Meters>,
    /// The meters that are in force for leased, adaptive and quota limits. For those limits,
    /// `meters` holds only the rate in the policy.
    pub terms: ExpiringMeters,
}

impl Default for PolicyMeters {
    fn default() -> Self {
        Self { meters: bytemuck::zeroed_box(), terms: ExpiringMeters::new() }
    }
}

impl PolicyMeters {
    /// Makes the meters, and continues each limit's virtual time from `earlier`. A new fleet limit
    /// starts empty and on its fallback, and admits nothing before `closed_until`.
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
            let meter = link_meter(manifest, rule, buckets, buckets.gauge.meter(old, at));
            metering.meters[rule.rule_index()] = meter;

            let Some(varies) = &rule.varies else { continue };
            let previous = before.and_then(|(rule, metering)| {
                Some((rule.varies.as_ref()?, metering.terms.get(&rule.rule_index())?))
            });
            let expiring = match (varies, previous) {
                (DynamicRate::Calendar(calendar), Some((was, expiring))) if was == varies => {
                    quota::renew(calendar, &meter, expiring, at)
                }
                (DynamicRate::Calendar(calendar), _) => quota::first(calendar, &meter, at),
                (DynamicRate::Adaptive { .. }, _) => {
                    let ceiling = Share::of(buckets.gauge.rate, buckets.gauge.burst);
                    let terms = match previous {
                        Some((DynamicRate::Adaptive { .. }, expiring)) => LeaseTerms::of(expiring),
                        _ => LeaseTerms { share: ceiling, asked: 0, expiry: 0, fallback: None },
                    };
                    // A new adaptive limit starts full, like any other local limit.
                    let old = old.copied().unwrap_or(Meter { base: 1, ..meter });
                    clamp_to_limit(LeaseTerms { fallback: Some(ceiling), ..terms }, buckets)
                        .expiring_meter(&meter, &old, at.now)
                }
                (&DynamicRate::Leased(fallback), _) => {
                    let terms = match previous {
                        Some((was, expiring)) if was == varies => LeaseTerms::of(expiring),
                        Some((DynamicRate::Leased(_), expiring)) => {
                            LeaseTerms { fallback, ..LeaseTerms::of(expiring) }
                        }
                        _ => {
                            let expiry = closed_until.unwrap_or(0);
                            LeaseTerms { share: Share::default(), asked: 0, expiry, fallback }
                        }
                    };
                    let old = old.copied().unwrap_or_else(|| empty(&meter, at.now));
                    clamp_to_limit(terms, buckets).expiring_meter(&meter, &old, at.now)
                }
            };
            metering.terms.insert(rule.rule_index(), expiring);
        }
        metering
    }

    /// Returns the meter that a limit's packets are charged by at `now`.
    pub fn in_force(&self, rule: &LoadedRule, now: u64) -> &Meter {
        self.terms
            .get(&rule.rule_index())
            .map_or(&self.meters[rule.rule_index()], |expiring| expiring.at(now))
    }

    /// Returns the expiring meters that put a lease on a rule and on its parts. There are none if
    /// the rule takes no lease.
    pub fn lease(
        &self,
        manifest: &Manifest,
        name: &str,
        terms: &LeaseTerms,
        now: u64,
    ) -> ExpiringMeters {
        let leased = manifest.limits().filter(|(rule, _)| {
            rule.varies.as_ref().is_some_and(DynamicRate::takes_lease)
                && manifest.owner_of(rule).name.as_str() == name
        });
        let expiring = |(rule, buckets): (&LoadedRule, &Buckets)| {
            let MeterSpec { rate, cost, .. } = buckets.gauge;
            let part = |share: Share| share.part(rule.percent, rate.unit, cost);
            let terms = LeaseTerms {
                share: part(terms.share),
                fallback: terms.fallback.map(part),
                ..*terms
            };
            let (configured, old) = (&self.meters[rule.rule_index()], self.in_force(rule, now));
            (rule.rule_index(), clamp_to_limit(terms, buckets).expiring_meter(configured, old, now))
        };
        leased.map(expiring).collect()
    }

    /// Returns new expiring meters for the quotas whose periods have ended.
    pub fn renew_quotas(&self, manifest: &Manifest, at: Moment) -> ExpiringMeters {
        let renew = |rule: &LoadedRule| {
            let Some(DynamicRate::Calendar(calendar)) = &rule.varies else { return None };
            let old =
                self.terms.get(&rule.rule_index()).filter(|expiring| expiring.ends <= at.now)?;
            Some((
                rule.rule_index(),
                quota::renew(calendar, &self.meters[rule.rule_index()], old, at),
            ))
        };
        manifest.rules.iter().filter_map(renew).collect()
    }

    /// Advances each limit's virtual time to that of `earlier`, once the earlier program has
    /// stopped. A faster meter ran ahead while both programs ran, and the buckets that it charged
    /// would otherwise count that gap as spending.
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

    /// Returns a cap for each limit whose burst is smaller than in any of `earlier`. A leased limit
    /// needs no cap, since its max TAT stays where it was.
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

/// Cuts a lease to the limit's own rate and burst, which the size of its quantum was chosen for.
fn clamp_to_limit(terms: LeaseTerms, buckets: &Buckets) -> LeaseTerms {
    let clamp = |share: Share| share.at_most(Share::of(buckets.gauge.rate, buckets.gauge.burst));
    LeaseTerms { share: clamp(terms.share), fallback: terms.fallback.map(clamp), ..terms }
}

/// Fills in the fields of a meter that depend on its cells, its parent and its children.
fn link_meter(manifest: &Manifest, rule: &LoadedRule, buckets: &Buckets, meter: Meter) -> Meter {
    let parent = rule.borrows_from.as_ref().and_then(|name| manifest.rule(name.as_str()));
    Meter {
        stride: buckets.stride(),
        headroom: rule.headroom.unwrap_or(0) * meter.token,
        parent: parent.map_or(MAX_RULES, LoadedRule::rule_index) as u32,
        // A child's own TAT does not say when it can borrow, so the drop cache must not wait on it.
        pace: if parent.is_some() { 0 } else { meter.pace },
        ..meter
    }
}
