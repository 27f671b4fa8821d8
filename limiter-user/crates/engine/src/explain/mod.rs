//! The reading half of the decision: what would happen to a packet, with nothing charged.

mod sketch;

use anyhow::Result;
use limiter_common::{
    algorithm::MAX_LANES,
    bucket::Meter,
    classify::address_row,
    host::Rules,
    layout::{Field, KNOWN_ROOT, Limits, Plan, Switches},
    packet::Packet,
};
use limiter_policy::{Action, Mode, RuleName, SECOND};
pub use sketch::Sketch;

use crate::{
    compile::{
        Bans, Buckets, Classifier, Compiled, Manifest, Metering, Moment, Placed, Role, TableSize,
    },
    report::{Balance, Cause, Explanation, Fate, ListedBan, MetRule, Probe, Standing},
};

/// A loaded policy at one instant.
pub struct Snapshot<'a> {
    pub manifest: &'a Manifest,
    pub classifier: &'a Classifier,
    pub metering: &'a Metering,
    pub switches: Switches,
    pub bans: &'a Bans,
    pub now: u64,
    /// Whether the packet's source has become known.
    pub learned: bool,
}

/// What a limit holds against one key.
#[derive(Default)]
pub struct Account {
    /// By lane.
    pub words: [u64; MAX_LANES as usize],
    pub banned_until: u64,
}

/// A limit that the packet meets.
struct Met<'a> {
    rule: &'a Placed,
    buckets: &'a Buckets,
    account: Account,
}

/// What a policy that has only just been loaded would do.
pub fn afresh(compiled: &Compiled, probe: Probe) -> Result<Explanation> {
    let manifest = &Manifest::seeded(compiled, TableSize::default());
    // Without its terms, a fleet's limit has the whole budget.
    let Metering { meters, .. } = Metering::new(manifest, None, Moment::default(), None);
    let snapshot = Snapshot {
        manifest,
        classifier: &compiled.classifier(manifest),
        metering: &Metering { meters, terms: Default::default() },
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
            let met = seats
                .filter_map(|&seat| {
                    self.manifest.limits().find(|(rule, _)| rule.seat() == usize::from(seat))
                })
                .map(|(rule, buckets)| {
                    Ok(Met { rule, buckets, account: account(rule, buckets, &packet)? })
                })
                .collect::<Result<Vec<_>>>()?;
            Ok(met.iter().map(|limit| self.limit(limit, &met, &packet)).collect())
        };
        let (enforced, muted) =
            (limits(&plan.limits[Plan::ENFORCED])?, limits(&plan.limits[Plan::MUTED])?);
        let (off, bans) = (self.off(), self.bans_on(&probe));

        let refused = if off.is_some() { Fate::WouldDrop } else { Fate::Drop };
        let by_filter = |cause| (cause, filter.as_ref().map(|rule| rule.name.clone()));
        // As in the counters, a part's doing is its rule's.
        let whole = |name: &Option<RuleName>| {
            Some(self.manifest.whole(self.manifest.rule(name.as_ref()?.as_str())?))
        };
        let mut answering = Vec::new();
        let refusal = match first_refusal(&enforced) {
            Some((Cause::Limited, name))
                if off.is_none() && whole(&name).is_some_and(|rule| rule.action.challenges()) =>
            {
                answering = limits(&plan.limits[Plan::CHALLENGED])?;
                first_refusal(&answering).or(Some((Cause::Challenged, name)))
            }
            refusal => refusal,
        };
        answering.retain(|rule| enforced.iter().all(|listed| listed.name != rule.name));
        let marking = limits(&plan.limits[Plan::MARKING])?;
        let muted_marking = limits(&plan.limits[Plan::MUTED_MARKING])?;
        let mark = match (first_refusal(&marking), first_refusal(&muted_marking)) {
            (Some((_, name)), _) if off.is_none() => Some((Cause::Marked, name)),
            (enforced, muted) => enforced.or(muted).map(|(_, name)| (Cause::WouldMark, name)),
        };
        let (verdict, (mut reason, rule)) = match (plan.filter, refusal, first_refusal(&muted)) {
            (Plan::ALLOWED, ..) => (Fate::Pass, by_filter(Cause::Allowed)),
            _ if !bans.is_empty() => (refused, (Cause::Banned, None)),
            (Plan::DENIED, ..) => (refused, by_filter(Cause::Denied)),
            (_, Some(refusal), _) => (refused, refusal),
            (Plan::MUTED_DENY, ..) => (Fate::WouldDrop, by_filter(Cause::Denied)),
            (.., Some(refusal)) => (Fate::WouldDrop, refusal),
            _ => (Fate::Pass, mark.unwrap_or((Cause::Admitted, None))),
        };
        let rule = whole(&rule);
        if let (Fate::Drop, Cause::Denied | Cause::Limited, Some(rule)) = (verdict, reason, rule) {
            let treatment = self.manifest.treatment(rule);
            // A probe without a destination is for some address of this host.
            let sent = Probe { to: probe.to.or(Some(probe.from)), ..probe }.packet();
            match rule.action {
                Action::Reject(_) if sent.is_answerable() => {
                    answering = limits(&treatment.limits_on_answers())?;
                    reason = first_refusal(&answering).map_or(Cause::Rejected, |_| reason);
                }
                Action::Redirect { .. }
                    if self.switches.exits[usize::from(treatment.exit)].gone == 0 =>
                {
                    reason = Cause::Redirected;
                }
                _ => {}
            }
        }
        let rule = rule.map(|rule| rule.name.clone());
        let lists = [enforced, answering, marking, muted, muted_marking];
        let rules = filter.into_iter().chain(lists.into_iter().flatten()).collect();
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
            .map(|(&prefix, ban)| ListedBan::manual(prefix, ban, self.now, self.off().is_none()))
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

    fn limit(&self, limit: &Met, all: &[Met], packet: &Packet) -> MetRule {
        let Met { rule, buckets, account } = limit;
        let meter = self.metering.in_force(rule, self.now);
        let (who, words) = (rule.entry().who(packet), &account.words);
        let banned = buckets.ban.is_some() && account.banned_until > self.now;
        MetRule {
            bucket: Some(Balance::new(buckets, &who, meter, words, self.now)),
            seconds_until_room: self.room_at(limit, all, packet).map(|at| self.seconds_until(at)),
            seconds_banned: banned.then(|| self.seconds_until(account.banned_until)),
            ..self.met(rule)
        }
    }

    /// When a limit next has room. As in the decision, it is a child that answers for a parent
    /// with nothing to lend.
    fn room_at(&self, limit: &Met, all: &[Met], packet: &Packet) -> Option<u64> {
        let room = |Met { rule, account, .. }: &Met, cost: u32, borrowing: bool| {
            let meter = self.metering.in_force(rule, self.now);
            let burst = meter.burst - if borrowing { meter.headroom } else { 0 };
            let tokens = rule.entry().tokens(packet) * u64::from(cost.max(meter.cost));
            Meter { burst, ..*meter }.room_at(self.now, tokens, |lane| account.words[lane as usize])
        };
        let is_child_of =
            |child: &Met, parent: &Met| child.rule.borrows_from.as_ref() == Some(&parent.rule.name);
        if limit.rule.borrows_from.is_some() {
            let parent = all.iter().find(|parent| is_child_of(limit, parent));
            let borrowed =
                parent.map_or(Some(self.now), |it| room(it, limit.buckets.gauge.cost, true));
            return room(limit, 1, false).into_iter().chain(borrowed).min();
        }
        let children: Vec<_> = all.iter().filter(|child| is_child_of(child, limit)).collect();
        let guaranteed = children.iter().filter(|child| room(child, 1, false) == Some(self.now));
        match guaranteed.map(|child| child.buckets.gauge.cost).max() {
            Some(cost) => room(limit, cost, false),
            None if children.is_empty() => room(limit, 1, true),
            None => Some(self.now),
        }
    }

    fn seconds_until(&self, deadline: u64) -> f64 {
        deadline.saturating_sub(self.now) as f64 / SECOND as f64
    }
}

/// The first of these limits to turn the packet away, and why.
fn first_refusal(limits: &[MetRule]) -> Option<(Cause, Option<RuleName>)> {
    limits.iter().find_map(|limit| Some((limit.refusal()?, Some(limit.name.clone()))))
}
