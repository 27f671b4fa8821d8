//! Runs the TLS demo, in which new clients fetch a page from nginx while forged addresses flood it
//! with SYNs.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use limiter_lab::{
    Flood, Wire, internet,
    packet::syn,
    web::{Nginx, PORT},
};

use super::{
    joined,
    limiter::Limiter,
    report::{Report, Run, Visit},
};

const POLICY: &str = include_str!("tls.toml");
const CLIENTS: u16 = 50;
const PACE: Duration = Duration::from_millis(60);
/// A client whose SYN is lost sends the next after this long.
const TIMEOUT: Duration = Duration::from_secs(1);
const LONGEST_FLOOD: Duration = Duration::from_secs(20);

pub(crate) fn run_all(interrupted: &AtomicBool) -> Result<Report> {
    eprintln!("{CLIENTS} new clients each give nginx a second to serve a page over TLS.");
    let quiet = run_one(Duration::ZERO, None, interrupted)?;

    eprintln!("Now forged addresses flood it with SYNs, as fast as one CPU can send.");
    let unprotected = run_one(LONGEST_FLOOD, None, interrupted)?;

    eprintln!("The same flood, with a plain limit that drops every SYN past its rate.");
    let plain = POLICY.replace("challenge", "drop");
    let plain_limit = Some(run_one(LONGEST_FLOOD, Some(&plain), interrupted)?);

    eprintln!("And with a limiter that answers those SYNs with a cookie:\n\n{POLICY}");
    let protected = run_one(LONGEST_FLOOD, Some(POLICY), interrupted)?;
    Ok(Report { scene: "tls", quiet, unprotected, plain_limit, protected })
}

/// Does one run, in new namespaces so that no flood leaves sockets behind for the next run.
fn run_one(flood_for: Duration, policy: Option<&str>, interrupted: &AtomicBool) -> Result<Run> {
    let wire = internet::wire()?;
    let (Wire { host, peer }, flooded) = (&wire, internet::wire_for_floods(&wire)?);
    // Linux has 1 by default, and challenges need 2.
    host.namespace.sysctl("net.ipv4.tcp_syncookies", if policy.is_some() { "2" } else { "1" })?;
    let nginx = Nginx::start(host)?;
    let limiter =
        policy.map(|policy| Limiter::start(&[host, &flooded.host], policy)).transpose()?;

    let over = AtomicBool::new(false);
    let flood = Flood::of(&syn().port(PORT)).random_sources(1).until(&over);
    let fetch = |number| match interrupted.load(Ordering::Relaxed) {
        true => Ok(None),
        false => nginx.client(peer, internet::ipv4_client(number)).get(TIMEOUT),
    };
    let (pages, sent) = thread::scope(|scope| {
        let flood = scope.spawn(|| flood.send_for(&flooded.peer, flood_for));
        let pages = internet::crowd(CLIENTS, PACE, fetch);
        over.store(true, Ordering::Relaxed);
        (pages, joined(flood))
    });
    ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
    let latencies = pages.into_iter().filter_map(Result::transpose).collect::<Result<_>>()?;

    // The flood bypasses the peer's stack, which therefore counts only the clients' packets. These
    // are subtracted from what the host received. With the limiter on, the clients' SYNs are not,
    // since XDP answers most of them. The few that pass count as flood.
    let mut clients = peer.namespace.counter("Tcp", "OutSegs")?;
    clients += peer.namespace.counter("Tcp", "RetransSegs")?;
    if limiter.is_some() {
        clients -= peer.namespace.counter("Tcp", "ActiveOpens")?;
    }
    let reached = host.namespace.counter("Tcp", "InSegs")?.saturating_sub(clients);
    let mut run = Run::new(sent?, reached, Visit { requests: CLIENTS.into(), latencies });
    if let Some(limiter) = limiter {
        run.stopped = limiter.stopped()?;
    }
    Ok(run)
}
