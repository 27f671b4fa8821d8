//! Explains each refusal in the log, in a number of lines that no flood can raise.

use std::{
    collections::HashMap,
    fmt,
    net::IpAddr,
    sync::{
        Mutex,
        mpsc::{SyncSender, sync_channel},
    },
    thread,
};

use limiter_policy::{RuleName, SECOND, request::Holder};
use tracing::{info, warn};

use super::{answer::retry_after, lock};
use crate::{Claim, Decision, Room};

/// Of each kind. Past this, a rule's refusals share one line and one ID for the rest of the second.
const LINES_A_SECOND: u32 = 50;

#[derive(Clone, Copy)]
pub struct DecisionId(u64);

impl fmt::Display for DecisionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

enum Line {
    Refusal(String),
    Warning(String),
}

pub struct Journal {
    /// To a thread of its own, so that a stalled log stalls no request.
    lines: SyncSender<Line>,
    page: Mutex<Page>,
}

/// One second's worth.
#[derive(Default)]
struct Page {
    second: u64,
    refusals: u32,
    warnings: u32,
    has_stranger: bool,
    shared: HashMap<RuleName, DecisionId>,
}

impl Journal {
    pub fn start() -> Self {
        let (lines, inbox) = sync_channel(4096);
        thread::spawn(move || {
            inbox.into_iter().for_each(|line| match line {
                Line::Refusal(text) => info!("{text}"),
                Line::Warning(text) => warn!("{text}"),
            })
        });
        Self { lines, page: Mutex::default() }
    }

    fn on_page<T>(&self, now: u64, write: impl FnOnce(&mut Page) -> T) -> T {
        let mut page = lock(&self.page);
        if now / SECOND > page.second {
            *page = Page { second: now / SECOND, ..Page::default() };
        }
        write(&mut page)
    }

    pub fn refusal(&self, decision: &Decision, blamed: &Claim, now: u64) -> DecisionId {
        let (id, rule) = (DecisionId(fastrand::u64(..)), &blamed.rule.name);
        self.on_page(now, |page| {
            if let Some(&shared) = page.shared.get(rule) {
                return shared;
            }
            let refusing = decision.claims.iter().filter(|claim| claim.refuses());
            let mut text = format!("decision {id}: refused by ");
            text += &Vec::from_iter(refusing.map(reason)).join("; and by ");
            page.refusals += 1;
            if page.refusals > LINES_A_SECOND {
                page.shared.insert(rule.clone(), id);
                text += &format!(". All that \"{rule}\" refuses in this second has this ID");
            }
            let _ = self.lines.try_send(Line::Refusal(text));
            id
        })
    }

    pub fn nearing_quota(&self, claim: &Claim, now: u64) {
        self.on_page(now, |page| {
            page.warnings += 1;
            if page.warnings <= LINES_A_SECOND {
                let (who, quota) = (holder(claim), claim.allowance.limit.request_allowance());
                let text = format!("{}: {who} has used 80% of {quota}", rule(claim));
                let _ = self.lines.try_send(Line::Warning(text));
            }
        });
    }

    pub fn stranger(&self, peer: IpAddr, now: u64) {
        if !self.on_page(now, |page| std::mem::replace(&mut page.has_stranger, true)) {
            let text =
                format!("{peer} asked about a request, and is not in the policy's `proxies`");
            let _ = self.lines.try_send(Line::Warning(text));
        }
    }
}

fn rule(claim: &Claim) -> String {
    let tier = claim.allowance.tier.as_ref().map(|tier| format!(", tier \"{tier}\""));
    format!("rule \"{}\"{}", claim.rule.name, tier.unwrap_or_default())
}

fn holder(claim: &Claim) -> String {
    match claim.rule.per {
        Holder::Total => "everyone together".into(),
        _ => format!("key {}", claim.bid.key),
    }
}

fn reason(claim: &Claim) -> String {
    let why = match claim.room {
        Room::Unreadable => "the key is too long, or there are two".into(),
        Room::Closed => "Redis is down, and the fallback is closed".into(),
        _ => format!(
            "{} has {} left and needs {}, of {}{}; room in {}s",
            holder(claim),
            claim.standing.unwrap_or_default().remaining,
            claim.bid.cost,
            if claim.fell_back() { "the fallback's " } else { "" },
            claim.allowance.limit.request_allowance(),
            retry_after(claim).unwrap_or_default(),
        ),
    };
    format!("{}: {why}", rule(claim))
}
