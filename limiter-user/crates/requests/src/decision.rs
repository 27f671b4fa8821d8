//! What is asked about a request, and what is decided.

use std::{fmt::Write, net::IpAddr, sync::Arc};

use hyper::HeaderMap;
use limiter_policy::{
    Limit, RuleName, SECOND,
    request::{RequestRule, Tier},
};

use super::buckets::Bid;

/// A request that a proxy asks about.
pub struct Question<'a> {
    /// The proxy.
    pub peer: IpAddr,
    /// The client's own, and the proxy's `X-Forwarded-For`, `-Method` and `-Uri`.
    pub headers: &'a HeaderMap,
    /// Whether there is a place for one more request to be held back.
    pub may_wait: bool,
}

/// What one rule says to one request. Times are nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Room {
    After(u64),
    NoneFor(u64),
    /// Only the fleet's store can say.
    Unknown,
    /// The store is down, and the rule falls back to closed.
    Closed,
    /// The key is too long, or there are several.
    Unreadable,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Standing {
    pub remaining: u64,
    /// The seconds until nothing is spent.
    pub whole_in: u64,
}

/// The limit in force for one tier of a rule.
#[derive(Debug)]
pub struct Allowance {
    pub tier: Option<RuleName>,
    pub limit: Limit,
    /// The rule's name and the tier's, in characters that need no escaping in a header or in JSON.
    pub label: String,
}

/// One request's dealings with one rule.
#[derive(Clone, Debug)]
pub struct Claim {
    pub rule: Arc<RequestRule>,
    pub allowance: Arc<Allowance>,
    pub bid: Bid,
    /// The rule is in shadow or disabled: it counts, and neither refuses nor delays.
    pub muted: bool,
    pub room: Room,
    /// After the request, where that is known.
    pub standing: Option<Standing>,
    /// This request took a quota past four fifths.
    pub nears_quota: bool,
    pub(super) purse: Purse,
}

/// What a claim is paid from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Purse {
    Buckets,
    /// A batch in hand, from which the cost has been taken already.
    Batch,
    /// The fleet's store, which is asked for this much.
    Store(u64),
    Fallback,
}

#[derive(Debug)]
pub struct Decision {
    pub client: IpAddr,
    pub claims: Vec<Claim>,
}

impl Allowance {
    pub fn new(rule: &RuleName, tier: &Tier, limit: Limit) -> Arc<Self> {
        let mut label = String::new();
        for name in [Some(rule), tier.name.as_ref()].into_iter().flatten() {
            label.extend((!label.is_empty()).then_some('/'));
            for byte in name.as_str().bytes() {
                match byte {
                    b' '..=b'~' if !br#""\%/,"#.contains(&byte) => label.push(byte.into()),
                    _ => drop(write!(label, "%{byte:02X}")),
                }
            }
        }
        Arc::new(Self { tier: tier.name.clone(), limit, label })
    }
}

impl Claim {
    /// The nanoseconds after which a request that the rule has no room for may come again.
    pub fn shortfall(&self) -> Option<u64> {
        match self.room {
            Room::After(_) | Room::Unknown => None,
            Room::NoneFor(time) => Some(time),
            Room::Closed => Some(SECOND),
            Room::Unreadable => Some(u64::MAX),
        }
    }

    pub fn refuses(&self) -> bool {
        !self.muted && self.shortfall().is_some()
    }

    pub fn delay(&self) -> u64 {
        match self.room {
            Room::After(delay) if !self.muted => delay,
            _ => 0,
        }
    }

    pub fn fell_back(&self) -> bool {
        self.purse == Purse::Fallback
    }

    /// How much to ask the fleet's store for, if it must be asked.
    pub fn wants(&self) -> Option<u64> {
        match (self.room, self.purse) {
            (Room::Unknown, Purse::Store(wanted)) => Some(wanted),
            _ => None,
        }
    }

    /// Notes the balance after `paid` was taken from it.
    pub(super) fn leaves(&mut self, standing: Standing, paid: u64) {
        let Limit { calendar, burst, .. } = &self.allowance.limit;
        let last_fifth = standing.remaining..standing.remaining + paid;
        self.nears_quota = calendar.is_some() && last_fifth.contains(&(burst / 5));
        self.standing = Some(standing);
    }
}

impl Decision {
    /// Of the rules that refuse, the one that will do so for longest.
    pub fn refusal(&self) -> Option<&Claim> {
        self.claims.iter().filter(|claim| claim.refuses()).max_by_key(|claim| claim.shortfall())
    }

    /// The nanoseconds for which a request that passes is held back.
    pub fn delay(&self) -> u64 {
        self.claims.iter().map(Claim::delay).max().unwrap_or(0)
    }
}
