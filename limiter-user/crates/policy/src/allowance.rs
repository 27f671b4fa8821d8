//! Reads the keys that say how much a limit lets through, and how that is counted.

use limiter_common::abi::MAX_SUB_BUCKETS;

use super::calendar::{self, Calendar, Cycle};
use super::limit::no_effect;
use super::table::{Field, Table};
use super::vocabulary::look_up;
use super::{Algorithm, DAY, Error, Fallback, Limit, MILLISECOND, Mistake, Mode, Rate, Unit};

pub(crate) const KEYS: [&str; 9] =
    ["rate", "burst", "algorithm", "cost", "quota", "timezone", "scope", "fallback", "adaptive"];

const SHORTEST_WINDOW_NS: u64 = MILLISECOND;
const LONGEST_WINDOW_NS: u64 = 366 * DAY;

/// Returns a limit with only these keys set. The caller adds `per`, bans and reserves.
pub(crate) fn read(rule: &Table<'_>, mode: Mode) -> Result<Limit, Error> {
    let algorithm = rule.read("algorithm", |field| {
        field.parse(|word| look_up("algorithm", word, &Algorithm::ALL))
    })?;
    let mut limit = match rule.get("quota") {
        Some(quota) => by_calendar(rule, quota)?,
        None => by_rate(rule, algorithm.unwrap_or_default())?,
    };
    limit.mode = mode;
    limit.cost = rule.read("cost", |field| field.parse(|text| cost(text, &limit)))?.unwrap_or(1);
    if limit.algorithm == Algorithm::SlidingLog {
        check_log(&limit).map_err(|mistake| match rule.get("rate") {
            Some(rate) => rate.error(mistake),
            None => rule.error(mistake),
        })?;
    }
    limit.fleet = fleet(rule, &limit)?;
    limit.adaptive =
        rule.read("adaptive", |field| super::adaptive::read(field, &limit))?.map(Box::new);
    Ok(limit)
}

fn by_rate(rule: &Table<'_>, algorithm: Algorithm) -> Result<Limit, Error> {
    rule.read("timezone", |field| {
        Err::<(), _>(no_effect(field, "write a \"quota\" in place of \"rate\""))
    })?;
    let written = rule.require("rate", "100/s")?;
    let (rate, default_burst) = written.parse(Rate::with_default_burst)?;
    let burst = match (algorithm, rule.get("burst")) {
        (Algorithm::TokenBucket, None) => default_burst,
        (Algorithm::TokenBucket, Some(burst)) => burst.parse(|text| rate.parse_burst(text))?,
        (_, Some(burst)) => return Err(no_effect(burst, "use algorithm = \"token-bucket\"")),
        (Algorithm::LeakyBucket, None) => rate.unit.least_burst(),
        (_, None) => window(rate).map_err(|mistake| written.error(mistake))?,
    };
    Ok(Limit { algorithm, ..Limit::new(rate, burst) })
}

fn by_calendar(rule: &Table<'_>, quota: Field<'_>) -> Result<Limit, Error> {
    if let Some(field) = ["rate", "burst", "algorithm"].into_iter().find_map(|key| rule.get(key)) {
        return Err(field.error_at_key(Mistake::new(
            format!("a limit with a \"quota\" cannot have \"{}\"", field.key()),
            "remove it; for a rate as well as a quota, write two limits",
        )));
    }
    let (rate, cycle) = quota.parse(|text| {
        let (amount, cycle) = text.split_once('/').ok_or_else(|| {
            Mistake::new("the quota has no period", "end it with \"/day\", \"/week\" or \"/month\"")
        })?;
        let cycle = Cycle::parse(cycle).map_err(|it| it.about(amount.len() + 1..text.len()))?;
        let rate = Rate::of_quota(amount, text, cycle.nominal())?;
        window(rate).map(|_| (rate, cycle))
    })?;
    let timezone = rule.read("timezone", |field| field.parse(calendar::timezone))?;
    Ok(Limit {
        algorithm: Algorithm::FixedWindow,
        calendar: Some(Calendar { cycle, timezone: timezone.unwrap_or_else(|| "UTC".into()) }),
        ..Limit::new(rate, rate.amount)
    })
}

/// Returns the amount that one window of this rate admits.
fn window(rate: Rate) -> Result<u64, Mistake> {
    if !(SHORTEST_WINDOW_NS..=LONGEST_WINDOW_NS).contains(&rate.period_ns) {
        return Err(Mistake::new(
            "a window lasts from a millisecond to a year",
            "write a whole amount over such a period, as in \"100/10s\"",
        ));
    }
    if rate.amount < rate.unit.least_burst() {
        return Err(Mistake::new(
            "the window is smaller than one full frame, which could then never pass",
            "write a larger amount, over a longer period",
        ));
    }
    Ok(rate.amount)
}

fn cost(text: &str, limit: &Limit) -> Result<u32, Mistake> {
    const MOST: u32 = 1_000_000;
    let cost =
        text.trim().parse().ok().filter(|cost| (1..=MOST).contains(cost)).ok_or_else(|| {
            Mistake::new(
                "\"cost\" is not a weight",
                format!("write a whole number from 1 to {MOST}"),
            )
        })?;
    let least = limit.rate.unit.least_burst_at(cost);
    if cost > 1 && least > limit.burst && limit.algorithm != Algorithm::LeakyBucket {
        return Err(Mistake::new(
            "at this cost the limit never has room",
            format!("lower it, or let the limit hold {}", limit.rate.unit.amount(least)),
        ));
    }
    Ok(cost)
}

fn check_log(limit: &Limit) -> Result<(), Mistake> {
    let message = match limit.rate.unit {
        Unit::Bytes => "a sliding log cannot count bytes".into(),
        Unit::Packets if limit.burst / u64::from(limit.cost) > MAX_SUB_BUCKETS.into() => {
            format!("a sliding log remembers at most {MAX_SUB_BUCKETS} at a time")
        }
        Unit::Packets => return Ok(()),
    };
    Err(Mistake::new(message, "use algorithm = \"sliding-window\""))
}

fn fleet(rule: &Table<'_>, limit: &Limit) -> Result<Option<Fallback>, Error> {
    const SCOPES: [(&str, bool); 2] = [("host", false), ("fleet", true)];
    let scope = rule.read("scope", |field| field.parse(|word| look_up("scope", word, &SCOPES)))?;
    if scope != Some(true) {
        return rule.read("fallback", |field| Err(no_effect(field, "add scope = \"fleet\"")));
    }
    rule.require("fallback", "closed")?.parse(|text| fallback(text, limit)).map(Some)
}

fn fallback(text: &str, limit: &Limit) -> Result<Fallback, Mistake> {
    if !text.trim_start().starts_with(|c: char| c.is_ascii_digit() || c == '.') {
        let words = [("open", Fallback::Open), ("closed", Fallback::Closed)];
        return look_up("fallback", text, &words);
    }
    let (rate, budget) = (text.parse::<Rate>()?, limit.rate);
    let part = rate.per_second() / budget.per_second();
    if rate.unit != budget.unit {
        let remedy = format!("write it in the same unit as {budget}");
        return Err(Mistake::new("the fallback and the rate count different things", remedy));
    }
    if part > 1.0 {
        return Err(Mistake::new(
            "the fallback is one host's part of the budget, and this is more than all of it",
            "write at most the rate divided by the number of hosts",
        ));
    }
    let least = rate.unit.least_burst_at(limit.cost).min(limit.burst);
    // Rounding error would otherwise make a tenth of 1,000 come out as 99.
    let burst = (limit.burst as f64 * part * (1.0 + 1e-14)) as u64;
    Ok(Fallback::Rate(rate, burst.clamp(least, limit.burst)))
}
