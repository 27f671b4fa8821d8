//! Acts as a well-behaved client, which sends requests at a steady pace and checks every answer.

use std::collections::HashMap;
use std::io;
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use super::service;
use crate::demo::joined;
use crate::demo::report::Visit;

const PACE: Duration = Duration::from_millis(10);
/// How long after its last request the client still listens.
const TIMEOUT: Duration = Duration::from_millis(500);

/// Sends requests on a connected `socket` for `duration`, or until `stop` is set.
pub(super) fn visit(
    socket: &UdpSocket,
    duration: Duration,
    stop: &AtomicBool,
) -> io::Result<Visit> {
    let end = Instant::now() + duration;
    let (asked, answers) = thread::scope(|scope| {
        let answers = scope.spawn(|| listen(socket, end + TIMEOUT, stop));
        (ask(socket, end, stop), joined(answers))
    });
    let (asked, answers) = (asked?, answers?);

    // Answers are checked only now, so that the client's own hashing adds to no latency.
    let latency = |(password, &asked): (u64, &Instant)| {
        answers.get(&service::answer(password)).map(|&answered| answered - asked)
    };
    let latencies = (0..).zip(&asked).filter_map(latency).collect();
    Ok(Visit { requests: asked.len() as u64, latencies })
}

/// Returns when each request left. A request's password is its number.
fn ask(socket: &UdpSocket, end: Instant, stop: &AtomicBool) -> io::Result<Vec<Instant>> {
    let mut asked = Vec::new();
    while Instant::now() < end && !stop.load(Ordering::Relaxed) {
        let request = service::request(asked.len() as u64);
        asked.push(Instant::now());
        socket.send(&request)?;
        thread::sleep(PACE);
    }
    Ok(asked)
}

/// Returns when each answer came.
fn listen(
    socket: &UdpSocket,
    end: Instant,
    stop: &AtomicBool,
) -> io::Result<HashMap<[u8; 16], Instant>> {
    socket.set_read_timeout(Some(service::POLL))?;
    let mut answers = HashMap::new();
    while Instant::now() < end && !stop.load(Ordering::Relaxed) {
        let mut answer = [0; 16];
        if service::receive(socket, &mut answer)?.is_some() {
            answers.entry(answer).or_insert_with(Instant::now);
        }
    }
    Ok(answers)
}
