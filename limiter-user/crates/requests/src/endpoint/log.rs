//! Logs the reason for each refusal, at a bounded number of lines a second.

use std::{collections::HashMap, fmt, net::IpAddr, sync::Mutex};

use limiter_policy::{RuleName, SECOND, request::Holder};
use tracing::{info, warn};

use super::answer::retry_after;
use crate::{Decision, RuleCheck, Verdict, lock};

/// The limit for refusals, and separately for quota warnings. Beyond it, a rule's refusals share
/// one line and one ID for the rest of the second.
const LINES_A_SECOND: u32 = 50;

#[derive(Clone, Copy)]
pub(super) struct DecisionId(u64);

impl fmt::Display for DecisionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

#[derive(Default)]
pub(super) struct DecisionLog(Mutex<Second>);

/// What has been logged in one second.
#[derive(Default)]
struct Second {
    number: u64,
    refusals: u32,
    warnings: u32,
    saw_untrusted_peer: bool,
    shared: HashMap<RuleName, DecisionId>,
}

impl DecisionLog {
    fn in_current_second<T>(&self, now: u64, write: impl FnOnce(&mut Second) -> T) -> T {
        let mut current = lock(&self.0);
        if now / SECOND > current.number {
            *current = Second { number: now / SECOND, ..Second::default() };
        }
        write(&mut current)
    }

    pub(super) fn refusal(&self, decision: &Decision, refusal: &RuleCheck, now: u64) -> DecisionId {
        let (id, rule) = (DecisionId(fastrand::u64(..)), &refusal.rule.name);
        self.in_current_second(now, |current| {
            if let Some(&shared) = current.shared.get(rule) {
                return shared;
            }
            let refusing = decision.checks.iter().filter(|check| check.refuses());
            let mut text = format!("decision {id}: refused by ");
            text += &Vec::from_iter(refusing.map(reason)).join("; and by ");
            current.refusals += 1;
            if current.refusals > LINES_A_SECOND {
                current.shared.insert(rule.clone(), id);
                text += &format!(". Every refusal by \"{rule}\" in this second has this ID");
            }
            info!("{text}");
            id
        })
    }

    pub(super) fn nearing_quota(&self, check: &RuleCheck, now: u64) {
        self.in_current_second(now, |current| {
            current.warnings += 1;
            if current.warnings <= LINES_A_SECOND {
                let (who, quota) = (holder(check), check.allowance.limit.request_allowance());
                warn!("{}: {who} has used 80% of {quota}", rule(check));
            }
        });
    }

    pub(super) fn untrusted_peer(&self, peer: IpAddr, now: u64) {
        if !self.in_current_second(now, |current| {
            std::mem::replace(&mut current.saw_untrusted_peer, true)
        }) {
            warn!("{peer} asked about a request, and is not in the policy's `proxies`");
        }
    }
}

fn rule(check: &RuleCheck) -> String {
    let tier = check.allowance.tier.as_ref().map(|tier| format!(", tier \"{tier}\""));
    format!("rule \"{}\"{}", check.rule.name, tier.unwrap_or_default())
}

fn holder(check: &RuleCheck) -> String {
    match check.rule.per {
        Holder::Total => "everyone together".into(),
        _ => format!("key {}", check.charge.key),
    }
}

fn reason(check: &RuleCheck) -> String {
    let why = match check.verdict {
        Verdict::BadKey => "the key is too long, or there are two".into(),
        Verdict::FailClosed => "Redis is down, and the fallback is closed".into(),
        _ => format!(
            "{} has {} left and needs {}, of {}{}; room in {}s",
            holder(check),
            check.balance.unwrap_or_default().remaining,
            check.charge.cost,
            if check.fell_back() { "the fallback's " } else { "" },
            check.allowance.limit.request_allowance(),
            retry_after(check).unwrap_or_default(),
        ),
    };
    format!("{}: {why}", rule(check))
}
