//! The scene that needs no other program: a client logs in to a UDP server that one network floods.

mod client;
mod service;

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::joined;
use super::limiter::Limiter;
use super::report::{Report, Scene};
use crate::lab::packet::udp;
use crate::lab::{Flood, Wire};

const POLICY: &str = include_str!("policy.toml");
const PORT: u16 = 7000;
/// The flood comes from every address of this /24.
const ATTACKERS: &str = "198.51.100.0";

const QUIET: Duration = Duration::from_secs(1);
const FLOODED: Duration = Duration::from_secs(3);

pub fn play_all(interrupted: &AtomicBool) -> Result<Report> {
    let wire = Wire::new()?;
    eprintln!("A client logs in to a UDP server across a private veth pair.");
    let quiet = play(&wire, false, interrupted)?;

    eprintln!("Now {ATTACKERS}/24 floods the server with logins, as fast as one CPU can send.");
    let unprotected = play(&wire, true, interrupted)?;

    eprintln!("The same flood again, with the limiter on {}:\n\n{POLICY}", wire.host.name);
    let limiter = Limiter::start(&[&wire.host], POLICY)?;
    let mut protected = play(&wire, true, interrupted)?;
    protected.stopped = limiter.stopped()?;
    Ok(Report { scene: "login", quiet, unprotected, plain_limit: None, protected })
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
