//! Measures the host's health: its CPU pressure, and how a service answers.

use std::{fs, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::{Request, Uri, client::conn::http1, header, http::uri::Authority};
use hyper_util::rt::TokioIo;
use limiter_policy::{Adaptive, HealthProbe, printable};
use tokio::{
    net::TcpStream,
    time::{Instant, sleep_until, timeout},
};

const CPU_PRESSURE: &str = "/proc/pressure/cpu";
/// The probes in each interval. The median counts, so that one slow probe does not cut the rate.
const PROBES: u32 = 3;

pub struct Reading {
    /// The signal divided by its target, or infinity for a failed probe.
    pub pressure: f64,
    /// The reading in words, for the log: "the CPU pressure is 63%".
    pub description: String,
}

/// Measures for one interval, or for as long as slow probes take, and returns the worst signal.
pub async fn read(adaptive: &Adaptive) -> Result<Reading> {
    let start = Instant::now();
    let stalled_before = adaptive.cpu_pressure.map(|_| stalled()).transpose()?;
    let mut probes = Vec::new();
    for number in 1..=PROBES {
        if let Some(probe) = &adaptive.probe {
            probes.push(probe_once(probe).await);
        }
        sleep_until(start + adaptive.interval * number / PROBES).await;
    }
    probes.sort_by(|a, b| a.pressure.total_cmp(&b.pressure));
    let mut readings = Vec::from_iter(probes.into_iter().nth(PROBES as usize / 2));
    if let Some((target, before)) = adaptive.cpu_pressure.zip(stalled_before) {
        let percent = 100.0 * stalled()?.saturating_sub(before).div_duration_f64(start.elapsed());
        let description = format!("the CPU pressure is {percent:.0}%");
        readings.push(Reading { pressure: percent / f64::from(target), description });
    }
    readings
        .into_iter()
        .max_by(|a, b| a.pressure.total_cmp(&b.pressure))
        .context("it has no signal")
}

/// Returns the total time since boot in which some task was waiting for a CPU.
fn stalled() -> Result<Duration> {
    let text =
        fs::read_to_string(CPU_PRESSURE).with_context(|| format!("cannot read {CPU_PRESSURE}"))?;
    total_in(&text).with_context(|| format!("{CPU_PRESSURE} has no total"))
}

/// Reads the running total. The file's averages lag by ten seconds, which would cause overshoot.
fn total_in(text: &str) -> Option<Duration> {
    let some = text.lines().find_map(|line| line.strip_prefix("some "))?;
    let total = some.split_whitespace().find_map(|word| word.strip_prefix("total="))?;
    total.parse().ok().map(Duration::from_micros)
}

async fn probe_once(HealthProbe { url, latency }: &HealthProbe) -> Reading {
    let (start, limit) = (Instant::now(), 2 * *latency);
    let (pressure, what) = match timeout(limit, get(url)).await {
        Ok(Ok(())) => {
            let taken = start.elapsed();
            (taken.div_duration_f64(*latency), format!("answers in {taken:.1?}"))
        }
        Ok(Err(error)) => (f64::INFINITY, format!("fails ({})", printable(&format!("{error:#}")))),
        Err(_) => (f64::INFINITY, format!("gives no answer in {limit:?}")),
    };
    Reading { pressure, description: format!("its probe {what}") }
}

/// Uses a new connection, so that the probe waits in the listen queue as a new client does.
async fn get(url: &Uri) -> Result<()> {
    let authority = url.authority().context("the URL has no host")?;
    let host = authority.host().trim_matches(['[', ']']);
    let stream = TcpStream::connect((host, authority.port_u16().unwrap_or(80))).await?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    let request = request(url, authority)?;
    // Dropping the answer unread ends the connection, however long its body is.
    let asking = async move { sender.send_request(request).await.map(|answer| answer.status()) };
    let status = tokio::join!(asking, connection).0?;
    ensure!(status.is_success() || status.is_redirection(), "status {}", status.as_u16());
    Ok(())
}

fn request(url: &Uri, authority: &Authority) -> Result<Request<Empty<Bytes>>> {
    // Unlike `as_str`, this puts a slash before a query that follows the host directly.
    let target = url.path_and_query().map_or("/".into(), ToString::to_string);
    Ok(Request::get(target)
        .header(header::HOST, authority.as_str())
        .header(header::USER_AGENT, concat!("limiter/", env!("CARGO_PKG_VERSION")))
        .header(header::CONNECTION, "close")
        .body(Empty::new())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pressure_is_the_total_of_some_and_not_of_full() {
        let text = "full avg10=0.00 avg60=0.00 avg300=0.00 total=7\n\
                    some avg10=1.50 avg60=0.20 avg300=0.05 total=2500000\n";
        assert_eq!(total_in(text), Some(Duration::from_millis(2500)));
        assert_eq!(total_in("some avg10=1.50"), None);
    }

    #[test]
    fn a_probe_without_a_path_asks_for_the_root() {
        for (url, target) in
            [("http://a", "/"), ("http://a:81?deep", "/?deep"), ("http://a/b?c", "/b?c")]
        {
            let url: Uri = url.parse().unwrap();
            assert_eq!(request(&url, url.authority().unwrap()).unwrap().uri().to_string(), target);
        }
    }
}
