//! Encodes the arguments of `charge.lua`, and decodes its reply.

use limiter_policy::{Algorithm, Limit, MICROSECOND, SECOND};
use serde::Serialize;

use crate::{Balance, Grant, RuleCheck, Verdict};

pub const SOURCE: &str = include_str!("charge.lua");
/// The 1 is the version of the stored format.
pub const SALT_KEY: &str = "limiter:1:salt";

/// For each check: its wait, the tokens taken, the balance, and the time until it is full again.
pub type Reply = Vec<(u64, u64, u64, u64)>;

/// The `Check` class of the script.
#[derive(Serialize)]
struct ScriptCheck {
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
    max_delay: u64,
    count_only: bool,
}

/// Encodes the checks that ask Redis as JSON. `unix` is this host's time, in nanoseconds.
pub fn encode(checks: &[RuleCheck], unix: u64) -> String {
    let asked = checks
        .iter()
        .filter_map(|check| Some(script_check(check, check.wanted_from_redis()?, unix)));
    serde_json::to_string(&Vec::from_iter(asked)).expect("a check is valid JSON")
}

fn script_check(check: &RuleCheck, want: u64, unix: u64) -> ScriptCheck {
    let Limit { algorithm, rate, burst, ref calendar, .. } = check.allowance.limit;
    let (amount, period) = if algorithm.is_bucket() {
        let common = common_divisor(rate.period_ns, MICROSECOND);
        (rate.amount * (MICROSECOND / common), rate.period_ns / common)
    } else {
        (burst, rate.period_ns.div_ceil(MICROSECOND))
    };
    // Redis has no time zones, so it is sent three period starts and picks one by its own clock.
    let starts = calendar.as_ref().map(|calendar| {
        let mut start = unix.saturating_sub(calendar.cycle.nominal() / 2);
        [(); 3].map(|()| {
            start = calendar.next_start(start);
            start / MICROSECOND
        })
    });
    ScriptCheck {
        // Tiers share their sets, so a key that changes tier keeps what it has spent.
        prefix: format!("limiter:1:{}:{}:", check.rule.name, family(algorithm)),
        key: format!("{:016x}", check.charge.key.0 >> 64),
        algorithm,
        amount,
        period,
        starts,
        burst,
        cost: check.charge.cost,
        want,
        max_delay: check.charge.max_delay / MICROSECOND,
        count_only: check.count_only,
    }
}

/// Names the format of an algorithm's state. A change of format starts a new set of Redis keys.
pub(crate) fn family(algorithm: Algorithm) -> &'static str {
    match algorithm {
        Algorithm::TokenBucket | Algorithm::LeakyBucket => "bucket",
        Algorithm::FixedWindow => "fixed",
        Algorithm::SlidingWindow => "sliding",
        Algorithm::SlidingLog => "log",
    }
}

fn common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { common_divisor(b, a % b) }
}

/// Decodes the reply to a call that [`encode`] prepared from the same `checks`.
pub fn grants(checks: &[RuleCheck], reply: Reply) -> Vec<Grant> {
    let asked = checks.iter().filter(|check| check.wanted_from_redis().is_some());
    let grants = asked.zip(reply).map(|(check, (wait, tokens, remaining, full_in))| {
        let verdict = match wait.checked_sub(check.charge.max_delay / MICROSECOND) {
            Some(excess @ 1..) => Verdict::RetryAfter(excess.saturating_mul(MICROSECOND)),
            _ => Verdict::AllowAfter(wait * MICROSECOND),
        };
        let full_in_secs = full_in.div_ceil(SECOND / MICROSECOND);
        Grant { verdict, tokens, balance: Balance { remaining, full_in_secs } }
    });
    grants.collect()
}
