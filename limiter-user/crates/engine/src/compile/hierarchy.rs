//! Checks the limits that share a parent limit, in which each child has a guaranteed part.

use limiter_policy::{Algorithm, Limit, Rule};

use super::{CompileError, space::Space};

fn children<'a>(rules: &'a [Rule], parent: &'a Rule) -> impl Iterator<Item = &'a Limit> {
    rules.iter().filter_map(Rule::limit).filter(|it| it.parent.as_ref() == Some(&parent.name))
}

/// Returns the tokens of a parent's burst that borrowers must leave, so that guaranteed packets
/// find room, or `None` for a rule without children. At least half of the burst can always be
/// borrowed.
pub fn headroom(rules: &[Rule], rule: &Rule) -> Option<u64> {
    let (limit, _) = rule.limit().zip(children(rules, rule).next())?;
    let highest_cost = children(rules, rule).map(|child| child.cost).fold(limit.cost, u32::max);
    let lendable = (limit.burst / 2).max(limit.rate.unit.least_burst_at(highest_cost));
    let guaranteed: u64 = children(rules, rule).map(|child| child.burst).sum();
    Some(guaranteed.min(limit.burst.saturating_sub(lendable)))
}

/// Checks that every parent can keep its children's guarantees. `bits` holds each rule's bit.
pub fn check(rules: &[Rule], bits: &[usize], space: &Space) -> Result<(), CompileError> {
    for (rule, &bit) in rules.iter().zip(bits) {
        let Some(child @ Limit { parent: Some(name), .. }) = rule.limit() else { continue };
        let refuse = |what: &str, remedy: &str| {
            let message = format!("\"{}\" has the parent \"{name}\", {what}", rule.name);
            Err(CompileError { line: rule.line, message, remedy: remedy.into() })
        };
        let found = rules.iter().zip(bits).find(|(other, _)| other.name == *name);
        let Some((parent_rule, parent, &parent_bit)) =
            found.and_then(|(parent_rule, bit)| Some((parent_rule, parent_rule.limit()?, bit)))
        else {
            return refuse("but no limit has that name", "name a [[limit]] of this policy");
        };
        if parent.parent.is_some() {
            return refuse("which has a parent itself", "keep to one level");
        }
        if !can_share(child) || !can_share(parent) {
            return refuse(
                "and both must be plain token buckets",
                "remove \"algorithm\", \"quota\", \"scope\", \"adaptive\", \"reserve\" and \"ban\" from them",
            );
        }
        if (child.per, child.rate.unit, child.mode) != (parent.per, parent.rate.unit, parent.mode) {
            return refuse(
                "which counts differently",
                "give both the same \"per\", \"mode\" and unit",
            );
        }
        if rule.action.marks() != parent_rule.action.marks() {
            return refuse("and only one of them marks", "give both action = \"mark\", or neither");
        }
        if !space.covers(parent_bit, bit) {
            return refuse(
                "which does not match all of its packets",
                "repeat the parent's match keys here, or remove them there",
            );
        }
        let guaranteed: f64 =
            children(rules, parent_rule).map(|child| child.rate.per_second()).sum();
        if guaranteed > parent.rate.per_second() * (1.0 + 1e-9) {
            return refuse(
                &format!("whose children are guaranteed more than its {}", parent.rate),
                "lower their rates, or raise the parent's",
            );
        }
        if child.cost < parent.cost {
            return refuse(
                "whose higher cost would be charged, and use up the other guarantees",
                "give this rule at least the parent's \"cost\"",
            );
        }
        if child.cost > 1 && parent.rate.unit.least_burst_at(child.cost) > parent.burst {
            return refuse("whose burst is less than this cost", "raise the parent's burst");
        }
    }
    Ok(())
}

/// Returns whether a limit is a plain token bucket, as a parent and its children must be.
fn can_share(limit: &Limit) -> bool {
    limit.algorithm == Algorithm::TokenBucket
        && limit.fleet.is_none()
        && limit.adaptive.is_none()
        && limit.reserve.is_none()
        && limit.ban.is_none()
}
