//! Reads `adaptive`: the floor to which a rate may fall, and the signals that lower it.

use std::{fmt, time::Duration};

use hyper::Uri;

use super::table::{Field, Table};
use super::text::{quoted, series};
use super::{Algorithm, Error, Limit, Mistake, Rate, format_duration, parse_duration, printable};

const KEYS: [&str; 5] = ["floor", "cpu-pressure", "probe", "latency", "interval"];
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

/// The settings of an adaptive limit, whose own rate is the ceiling. At least one signal is set.
#[derive(Clone, Debug, PartialEq)]
pub struct Adaptive {
    pub floor: Rate,
    /// The percentage of time in which some task may be kept waiting for a CPU.
    pub cpu_pressure: Option<u8>,
    pub probe: Option<HealthProbe>,
    pub interval: Duration,
}

#[derive(Clone, Debug, PartialEq)]
pub struct HealthProbe {
    pub url: Uri,
    /// The longest acceptable response time, which is at most the interval.
    pub latency: Duration,
}

pub(crate) fn read(field: Field<'_>, limit: &Limit) -> Result<Adaptive, Error> {
    if limit.algorithm != Algorithm::TokenBucket || limit.fleet.is_some() {
        return Err(field.error_at_key(Mistake::new(
            "only one host's token bucket can adapt",
            "remove \"adaptive\", or else \"algorithm\", \"quota\" and \"scope\"",
        )));
    }
    let table = field.as_table().ok_or_else(|| {
        let remedy = "write adaptive = { floor = \"100/s\", cpu-pressure = \"40%\" }";
        field.error(Mistake::new("\"adaptive\" is not a table", remedy))
    })?;
    if let Some(ceiling) = table.get("ceiling") {
        let mistake = Mistake::new("the ceiling is the rule's own rate", "write it as \"rate\"");
        return Err(ceiling.error_at_key(mistake));
    }
    table.only_keys(&KEYS)?;
    let floor = table.require("floor", "100/s")?.parse(|text| floor(text, limit.rate))?;
    let interval =
        table.read("interval", |it| it.parse(interval))?.unwrap_or(Duration::from_secs(1));
    let cpu_pressure = table.read("cpu-pressure", Field::percentage)?;
    let probe = probe(&table, interval)?;
    if cpu_pressure.is_none() && probe.is_none() {
        let remedy = "add cpu-pressure = \"40%\", or probe = \"http://127.0.0.1/health\"";
        return Err(field.error_at_key(Mistake::new("the rate has no signal to adapt to", remedy)));
    }
    Ok(Adaptive { floor, cpu_pressure, probe, interval })
}

fn floor(text: &str, ceiling: Rate) -> Result<Rate, Mistake> {
    let floor: Rate = text.parse()?;
    if floor.unit == ceiling.unit && floor.per_second() < ceiling.per_second() {
        return Ok(floor);
    }
    let remedy = format!("write a rate under {}, in the same unit", quoted(&ceiling.to_string()));
    Err(Mistake::new("the floor is not under the rule's rate", remedy))
}

fn interval(text: &str) -> Result<Duration, Mistake> {
    Some(parse_duration(text)?)
        .filter(|time| (SHORTEST_INTERVAL..=LONGEST_INTERVAL).contains(time))
        .ok_or_else(|| {
            Mistake::new("the interval is out of range", "write one from \"100ms\" to \"10m\"")
        })
}

fn probe(table: &Table<'_>, interval: Duration) -> Result<Option<HealthProbe>, Error> {
    if table.get("probe").is_none() && table.get("latency").is_none() {
        return Ok(None);
    }
    let url = table.require("probe", "http://127.0.0.1/health")?.parse(url)?;
    let latency = table.require("latency", "100ms")?.parse(|text| match parse_duration(text)? {
        latency if latency <= interval => Ok(latency),
        _ => Err(Mistake::new(
            format!("the latency is longer than the interval of {}", format_duration(interval)),
            "lower it, or raise \"interval\"",
        )),
    })?;
    Ok(Some(HealthProbe { url, latency }))
}

fn url(text: &str) -> Result<Uri, Mistake> {
    let plain = |url: &Uri| {
        // This refuses a password, which would be logged, and a port that is not a number.
        let bare = |host: &str| url.port().map_or(host.to_owned(), |port| format!("{host}:{port}"));
        url.scheme_str() == Some("http")
            && url
                .authority()
                .is_some_and(|it| !it.host().is_empty() && it.as_str() == bare(it.host()))
    };
    text.parse().ok().filter(plain).ok_or_else(|| {
        let remedy =
            "write one such as \"http://127.0.0.1:8080/health\", with no TLS and no password";
        Mistake::new("the probe is not a plain HTTP URL", remedy)
    })
}

impl fmt::Display for Adaptive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pressure =
            self.cpu_pressure.map(|percent| format!("the CPU pressure is over {percent}%"));
        let probe = self.probe.as_ref().map(|HealthProbe { url, latency }| {
            format!(
                "{} fails or takes over {}",
                printable(&url.to_string()),
                format_duration(*latency)
            )
        });
        let signals = series(pressure.into_iter().chain(probe), "or");
        write!(f, "the rate falls as far as {} while {signals}", self.floor.describe())?;
        write!(f, ", judged every {}", format_duration(self.interval))
    }
}
