//! Reads the keys that only a limit has: its buckets, rate and burst.

use std::time::Duration;

use super::table::{Field, Table};
use super::vocabulary::look_up;
use super::{Error, Limit, Mistake, Mode, Per, PrefixLengths, Rate, parse_duration};

const LONGEST_BAN: Duration = Duration::from_secs(366 * 86_400);

pub const KEYS: [&str; 9] =
    ["per", "ipv4-prefix", "ipv6-prefix", "rate", "burst", "mode", "ban", "action", "algorithm"];

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Source,
    Prefix,
    Destination,
    Port,
    SourcePort,
    Total,
}

const PARTS: [(&str, Part); 6] = [
    ("source", Part::Source),
    ("prefix", Part::Prefix),
    ("destination", Part::Destination),
    ("port", Part::Port),
    ("source-port", Part::SourcePort),
    ("total", Part::Total),
];

pub fn read(rule: &Table<'_>, mode: Mode) -> Result<Limit, Error> {
    let mut per = per(rule.require("per", "source")?)?;
    rule.read("ipv4-prefix", |it| set_length(it, per.source.as_mut().map(|it| &mut it.v4), 32))?;
    rule.read("ipv6-prefix", |it| set_length(it, per.source.as_mut().map(|it| &mut it.v6), 128))?;
    let (rate, default_burst) = rule.require("rate", "100/s")?.parse(Rate::with_default_burst)?;
    let burst = rule.read("burst", |it| it.parse(|text| rate.parse_burst(text)))?;
    let ban = rule.read("ban", |it| ban(it, per))?;
    Ok(Limit { per, rate, burst: burst.unwrap_or(default_burst), mode, ban })
}

fn ban(field: Field<'_>, per: Per) -> Result<Duration, Error> {
    if per.source.is_none() {
        return Err(field.blame_key(Mistake::new(
            "this limit is shared by all sources, so it has nobody to ban",
            "remove \"ban\", or put \"source\" or \"prefix\" in \"per\"",
        )));
    }
    field.parse(|text| match parse_duration(text)? {
        time if time > LONGEST_BAN => {
            Err(Mistake::new("a ban lasts at most a year", "use a [[deny]] rule for longer"))
        }
        time => Ok(time),
    })
}

fn per(field: Field<'_>) -> Result<Per, Error> {
    let parts: Vec<_> = field.parse_each(|word| look_up("kind of bucket", word, &PARTS))?;
    let has = |part| parts.contains(&part);
    if has(Part::Total) && parts.iter().any(|&part| part != Part::Total) {
        return Err(field.blame(Mistake::new(
            "\"total\" is one bucket for all packets, so nothing can divide it",
            "write \"total\" alone, or use two limits",
        )));
    }
    let source = match (has(Part::Source), has(Part::Prefix)) {
        (true, true) => {
            return Err(field.blame(Mistake::new(
                "one bucket cannot be both per \"source\" and per \"prefix\"",
                "use two limits, one for each",
            )));
        }
        (true, false) => Some(PrefixLengths::SOURCE),
        (false, true) => Some(PrefixLengths::PREFIX),
        (false, false) => None,
    };
    Ok(Per {
        source,
        destination: has(Part::Destination),
        port: has(Part::Port),
        source_port: has(Part::SourcePort),
    })
}

fn set_length(field: Field<'_>, length: Option<&mut u8>, width: u8) -> Result<(), Error> {
    let Some(length) = length else {
        return Err(field.blame_key(Mistake::new(
            format!("\"{}\" has no effect on this limit", field.key()),
            "remove it, or put \"source\" or \"prefix\" in \"per\"",
        )));
    };
    *length = field.parse(|text| {
        let number = text.strip_prefix('/').unwrap_or(text).parse().ok();
        number.filter(|&number| number <= width).ok_or_else(|| {
            let message = format!("\"{}\" is not a prefix length", field.key());
            Mistake::new(message, format!("write a number from 0 to {width}"))
        })
    })?;
    Ok(())
}
