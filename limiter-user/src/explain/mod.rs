//! The reading half of the decision: what would happen to a packet, with nothing charged.

mod probe;

use anyhow::Result;
use limiter_common::{
    classify::address_row,
    host::Rules,
    layout::{Field, KNOWN_ROOT, Limits, Meters, Plan, Rule, Switches},
    packet::Packet,
};
pub use probe::{Probe, Sketch};

use crate::{
    compile::{Ban, Bans, Buckets, Classifier, Compiled, Manifest, Placed, Role, TableSize},
    policy::{Mode, RuleName},
    report::{Balance, Cause, Explanation, Fate, ListedBan, MetRule, Standing},
};

/// A loaded policy at one instant.
pub struct Snapshot<'a> {
    pub manifest: &'a Manifest,
    pub classifier: &'a Classifier,
    pub meters: &'a Meters,
    pub switches: Switches,
    pub bans: &'a Bans,
    pub now: u64,
    /// Whether the packet's source has become known.
    pub learned: bool,
}

/// What a limit holds against one key.
#[derive(Default)]
pub struct Account {
    pub word: u64,
    pub banned_until: u64,
}

/// What a policy that has only just been loaded would do.
pub fn afresh(compiled: &Compiled, probe: Probe) -> Result<Explanation> {
    let manifest = &Manifest::seeded(compiled, TableSize::default());
    let snapshot = Snapshot {
        manifest,
        classifier: &compiled.classifier(manifest),
        meters: &manifest.meters(None, 0),
        switches: manifest.mute(Switches::default(), |_| false),
        bans: &Bans::default(),
        now: 0,
        learned: false,
    };
    snapshot.explain(probe, |_, _, _| Ok(Account::default()))
}

impl Snapshot<'_> {
    pub fn explain(
        &self,
        probe: Probe,
        account: impl Fn(&Placed, &Buckets, &Packet) -> Result<Account>,
    ) -> Result<Explanation> {
        let packet = probe.packet();
        let uses = |field| self.classifier.uses(field);
        let listed = address_row(self.classifier, KNOWN_ROOT, &packet, &packet.source) != 0;
        let known = (uses(Field::Learning) || uses(Field::Listed))
            .then_some(listed || self.learned && uses(Field::Learning));
        let plan = self.classifier.plan(
            &packet,
            probe.standing(known == Some(true)),
            &self.switches.muted,
        );
        let filter = self.manifest.rules.iter().find(|rule| rule.slot == plan.filter_slot);
        let filter = filter.filter(|_| plan.filter != Plan::UNFILTERED).map(|rule| self.met(rule));
        let limits = |limits: &Limits| -> Result<Vec<MetRule>> {
            // The decision asks the widest first, and blames the first that refuses.
            let seats = limits.seats[..limits.count as usize].iter().rev();
            seats
                .filter_map(|&seat| {
                    self.manifest.limits().find(|(rule, _)| rule.seat() == usize::from(seat))
                })
                .map(|(rule, buckets)| {
                    Ok(self.limit(rule, buckets, &packet, account(rule, buckets, &packet)?))
                })
                .collect()
        };
        let (enforced, muted) =
            (limits(&plan.limits[Plan::ENFORCED])?, limits(&plan.limits[Plan::MUTED])?);
        let (off, bans) = (self.off(), self.bans_on(&probe));

        let first = |rules: &[MetRule]| {
            rules.iter().find_map(|rule| Some((rule.refusal()?, Some(rule.name.clone()))))
        };
        let refused = if off.is_some() { Fate::WouldDrop } else { Fate::Drop };
        let by_filter = |cause| (cause, filter.as_ref().map(|rule| rule.name.clone()));
        let challenges = |name: &RuleName| {
            self.manifest
                .rule(name.as_str())
                .is_some_and(|rule| rule.purpose & Rule::CHALLENGES != 0)
        };
        let mut answering = Vec::new();
        let refusal = match first(&enforced) {
            Some((Cause::Limited, Some(name))) if challenges(&name) && off.is_none() => {
                answering = limits(&plan.limits[Plan::CHALLENGED])?;
                first(&answering).or(Some((Cause::Challenged, Some(name))))
            }
            refusal => refusal,
        };
        answering.retain(|rule| enforced.iter().all(|listed| listed.name != rule.name));
        let (verdict, (reason, rule)) = match (plan.filter, refusal, first(&muted)) {
            (Plan::ALLOWED, ..) => (Fate::Pass, by_filter(Cause::Allowed)),
            _ if !bans.is_empty() => (refused, (Cause::Banned, None)),
            (Plan::DENIED, ..) => (refused, by_filter(Cause::Denied)),
            (_, Some(refusal), _) => (refused, refusal),
            (Plan::MUTED_DENY, ..) => (Fate::WouldDrop, by_filter(Cause::Denied)),
            (.., Some(refusal)) => (Fate::WouldDrop, refusal),
            _ => (Fate::Pass, (Cause::Admitted, None)),
        };
        // As in the counters, a part's doing is its rule's.
        let rule = rule
            .and_then(|name| self.manifest.rule(name.as_str()))
            .map(|rule| self.manifest.whole(rule).name.clone());
        let rules = filter.into_iter().chain(enforced).chain(answering).chain(muted).collect();
        Ok(Explanation { packet: probe, verdict, reason, rule, off, known, rules, bans })
    }

    fn off(&self) -> Option<Standing> {
        self.switches.are_off(|| self.now).then_some(match self.switches.off {
            off if off & Switches::DISABLED != 0 => Standing::Disabled,
            off if off & Switches::SHADOW != 0 => Standing::Shadow,
            _ => Standing::Unconfirmed,
        })
    }

    fn bans_on(&self, probe: &Probe) -> Vec<ListedBan> {
        let bans = self.bans.0.iter();
        bans.filter(|(prefix, ban)| prefix.contains(probe.from) && ban.deadline > self.now)
            .map(|(&prefix, ban)| ListedBan {
                prefix,
                seconds_left: (ban.deadline != Ban::FOREVER)
                    .then(|| self.seconds_until(ban.deadline)),
                rule: None,
                enforced: self.off().is_none(),
                by: Some(ban.by.clone()),
                reason: ban.reason.clone(),
            })
            .collect()
    }

    fn met(&self, rule: &Placed) -> MetRule {
        MetRule {
            name: rule.name.clone(),
            role: rule.role,
            state: match rule.mode {
                _ if rule.role != Role::Allow && rule.is_disabled(&self.switches) => {
                    Standing::Disabled
                }
                Mode::Shadow => Standing::Shadow,
                Mode::Enforce => Standing::Enforced,
            },
            bucket: None,
            seconds_until_room: None,
            seconds_banned: None,
        }
    }

    fn limit(
        &self,
        rule: &Placed,
        buckets: &Buckets,
        packet: &Packet,
        account: Account,
    ) -> MetRule {
        let (entry, meter) = (rule.entry(), &self.meters[rule.seat()]);
        let tokens = entry.tokens(packet);
        let lacking =
            meter.charge(self.now, tokens).on(account.word).err().map_or(0, |short| short.0);
        let banned = buckets.ban.is_some() && account.banned_until > self.now;
        MetRule {
            bucket: Some(Balance::new(buckets, &entry.who(packet), meter, account.word, self.now)),
            seconds_until_room: (tokens <= buckets.burst)
                .then(|| lacking as f64 / meter.token as f64 / buckets.rate.per_second()),
            seconds_banned: banned.then(|| self.seconds_until(account.banned_until)),
            ..self.met(rule)
        }
    }

    fn seconds_until(&self, deadline: u64) -> f64 {
        deadline.saturating_sub(self.now) as f64 / 1e9
    }
}
