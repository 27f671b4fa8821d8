//! What goes to `charge.lua`, and what comes back.

use limiter_policy::{Algorithm, Limit, MICROSECOND, SECOND};
use serde::Serialize;

use crate::{Claim, Grant, Room, Standing};

pub const SOURCE: &str = include_str!("charge.lua");
/// The number is the version of all that is stored under it.
pub const SALT_KEY: &str = "limiter:1:salt";

/// For each claim: its wait, the tokens taken, the balance, and the time until nothing is owed.
pub type Reply = Vec<(u64, u64, u64, u64)>;

/// The script's `Claim`.
#[derive(Serialize)]
struct Order {
    prefix: String,
    key: String,
    algorithm: Algorithm,
    amount: u64,
    period: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    starts: Option<[u64; 3]>,
    burst: u64,
    cost: u64,
    want: u64,
    patience: u64,
    muted: bool,
}

/// The claims that want the store, as JSON. `unix` is this host's time, in nanoseconds.
pub fn orders(claims: &[Claim], unix: u64) -> String {
    let orders = claims.iter().filter_map(|claim| Some(order(claim, claim.wants()?, unix)));
    serde_json::to_string(&Vec::from_iter(orders)).expect("an order is JSON")
}

fn order(claim: &Claim, want: u64, unix: u64) -> Order {
    let Limit { algorithm, rate, burst, ref calendar, .. } = claim.allowance.limit;
    let (family, amount, period) = match algorithm {
        Algorithm::TokenBucket | Algorithm::LeakyBucket => {
            let common = common_divisor(rate.period_ns, MICROSECOND);
            ("bucket", rate.amount * (MICROSECOND / common), rate.period_ns / common)
        }
        Algorithm::FixedWindow => ("fixed", burst, rate.period_ns.div_ceil(MICROSECOND)),
        Algorithm::SlidingWindow => ("sliding", burst, rate.period_ns.div_ceil(MICROSECOND)),
        Algorithm::SlidingLog => ("log", burst, rate.period_ns.div_ceil(MICROSECOND)),
    };
    // Redis knows no time zones. It picks among these by its own clock.
    let starts = calendar.as_ref().map(|calendar| {
        let mut start = unix.saturating_sub(calendar.cycle.nominal() / 2);
        [(); 3].map(|()| {
            start = calendar.next_start(start);
            start / MICROSECOND
        })
    });
    Order {
        // Tiers share their sets, so a key that changes tier keeps what it has spent.
        prefix: format!("limiter:1:{}:{family}:", claim.rule.name),
        key: format!("{:016x}", claim.bid.key.0 >> 64),
        algorithm,
        amount,
        period,
        starts,
        burst,
        cost: claim.bid.cost,
        want,
        patience: claim.bid.patience / MICROSECOND,
        muted: claim.muted,
    }
}

fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

pub fn grants(claims: &[Claim], reply: Reply) -> Vec<Grant> {
    let asked = claims.iter().filter(|claim| claim.wants().is_some());
    let grants = asked.zip(reply).map(|(claim, (wait, tokens, remaining, rest))| {
        let room = match wait.checked_sub(claim.bid.patience / MICROSECOND) {
            Some(excess @ 1..) => Room::NoneFor(excess.saturating_mul(MICROSECOND)),
            _ => Room::After(wait * MICROSECOND),
        };
        let whole_in = rest.div_ceil(SECOND / MICROSECOND);
        Grant { room, tokens, standing: Standing { remaining, whole_in } }
    });
    grants.collect()
}
