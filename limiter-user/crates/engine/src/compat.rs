//! The names that release 0.1.0 gave to this crate's methods. Nothing in the workspace uses them.

use limiter_common::abi::{
    ExpiringMeter, MatchedRules, Meter, Packet, PeerState, Rule, RuleAction, RuleSet,
};
use limiter_policy::{Bundle, Error, Policy};

use crate::{
    compile::{
        Classifier, Compiled, DynamicRate, ExpiringMeters, LeaseTerms, LoadedRule, Manifest,
        MeterSpec, Moment, PolicyMeters,
    },
    explain::{Cause, MatchedRule, Probe},
    model::Model,
};

/// Defines methods under their old names.
macro_rules! methods {
    ($($owner:ty { $($old:ident($($argument:ident: $type:ty),*) -> $result:ty = $new:ident;)+ })+) => {$(
        impl $owner {$(
            #[doc(hidden)]
            #[deprecated]
            #[allow(clippy::needless_lifetimes)]
            pub fn $old<'a>(&'a self, $($argument: $type),*) -> $result {
                self.$new($($argument),*)
            }
        )+}
    )+};
}

methods! {
    Classifier { plan(packet: &Packet, peer: PeerState, muted: &RuleSet) -> MatchedRules = matched_rules; }
    DynamicRate { takes_terms() -> bool = takes_lease; }
    LeaseTerms { term(whole: &Meter, old: &Meter, now: u64) -> ExpiringMeter = expiring_meter; }
    LoadedRule {
        entry() -> Rule = to_abi;
        seat() -> usize = rule_index;
    }
    Manifest {
        exits() -> Vec<&'a str> = redirect_targets;
        treatment(rule: &LoadedRule) -> RuleAction = rule_action;
        whole(rule: &'a LoadedRule) -> &'a LoadedRule = owner_of;
        written() -> impl Iterator<Item = &'a LoadedRule> = policy_rules;
    }
    MeterSpec { most_lanes() -> u32 = max_sub_buckets; }
    PolicyMeters { turn(manifest: &Manifest, at: Moment) -> ExpiringMeters = renew_quotas; }
    Probe { standing(known: bool) -> PeerState = peer_state; }
}

#[doc(hidden)]
impl Compiled {
    #[deprecated]
    pub fn blaming(policy: Policy, bundle: &Bundle) -> Result<Self, Error> {
        Self::with_bundle(policy, bundle)
    }
}

#[doc(hidden)]
impl MatchedRule {
    #[deprecated]
    pub fn refusal(&self) -> Option<Cause> {
        let over_limit = (self.seconds_until_room != Some(0.0)).then_some(Cause::Limited);
        self.seconds_banned.map(|_| Cause::Banned).or(over_limit)
    }
}

#[doc(hidden)]
impl Model {
    #[deprecated]
    pub fn stand_alone(&mut self, unix: u64) {
        self.run_standalone(unix);
    }

    #[deprecated]
    pub fn turn_calendars(&mut self) {
        self.renew_quotas();
    }
}
