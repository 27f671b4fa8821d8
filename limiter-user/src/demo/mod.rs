//! `limiter demo`: a client and a server on a private wire, left alone, flooded, and flooded with
//! the limiter on.

mod client;
mod limiter;
mod report;
mod service;

use std::io::{self, Write};
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use nix::unistd::geteuid;
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use self::limiter::Limiter;
use self::report::{Report, Scene};
use crate::lab::packet::udp;
use crate::lab::{Flood, Wire};

const POLICY: &str = include_str!("policy.toml");
const PORT: u16 = 7000;
/// The flood comes from every address of this /24.
const ATTACKERS: &str = "198.51.100.0";

const QUIET: Duration = Duration::from_secs(1);
const FLOODED: Duration = Duration::from_secs(3);

/// Plays the three scenes and prints how they compare. Fails unless the limiter did its job.
pub fn run(json: bool) -> Result<()> {
    ensure!(
        geteuid().is_root(),
        "the demo makes network namespaces and loads BPF, which takes root: run it with sudo"
    );
    // A signal only sets this, so that every guard gets to clean up.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register(signal, Arc::clone(&interrupted))?;
    }

    let report = play_all(&interrupted);
    ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");
    let report = report?;
    let text = if json { serde_json::to_string(&report)? } else { report.to_string() };
    writeln!(io::stdout(), "{text}")?;
    report.verdict()
}

fn play_all(interrupted: &AtomicBool) -> Result<Report> {
    let wire = Wire::new()?;
    eprintln!("A client logs in to a UDP server across a private veth pair.");
    let quiet = play(&wire, false, interrupted)?;

    eprintln!("Now {ATTACKERS}/24 floods the server with logins, as fast as one CPU can send.");
    let unprotected = play(&wire, true, interrupted)?;

    eprintln!("The same flood again, with the limiter on {}:\n\n{POLICY}", wire.host.name);
    let limiter = Limiter::start(&wire.host, POLICY)?;
    let mut protected = play(&wire, true, interrupted)?;
    protected.dropped_in_xdp = limiter.dropped()?;
    Ok(Report { quiet, unprotected, protected })
}

fn play(wire: &Wire, flooded: bool, interrupted: &AtomicBool) -> Result<Scene> {
    let address = SocketAddr::from((wire.host.ipv4, PORT));
    let server = wire.host.namespace.run(|| UdpSocket::bind(address))?;
    let client = wire.peer.namespace.run(|| UdpSocket::bind((wire.peer.ipv4, 0)))?;
    client.connect(address)?;
    let login = udp().to(wire.host.ipv4).port(PORT).payload(&service::request(u64::MAX));
    let flood = Flood::of(&login).random_sources_in(ATTACKERS, 24, 1).until(interrupted);
    let (duration, flood_duration) =
        if flooded { (FLOODED, FLOODED) } else { (QUIET, Duration::ZERO) };

    let delivered = || wire.host.namespace.counter("Ip", "InDelivers");
    let delivered_before = delivered()?;
    let over = AtomicBool::new(false);
    let (visit, sent) = thread::scope(|scope| {
        let server = scope.spawn(|| service::serve(&server, &over));
        let flood = scope.spawn(|| flood.send_for(&wire.peer, flood_duration));
        let visit = client::visit(&client, duration, interrupted);
        over.store(true, Ordering::Relaxed);
        joined(server).context("the server failed")?;
        anyhow::Ok((visit.context("the client failed")?, joined(flood)?))
    })?;
    ensure!(!interrupted.load(Ordering::Relaxed), "interrupted");

    let reached = (delivered()? - delivered_before).saturating_sub(visit.requests);
    Ok(Scene::new(sent, reached, visit))
}

fn joined<T>(thread: ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|why| std::panic::resume_unwind(why))
}
