//! Slow and silent clients on the request port and the metrics port.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use limiter_tests::{
    daemon::{Instance, PATIENCE, Running, binary},
    requests::ENDPOINT,
    scraper::{ADDRESS, METRICS, Scraper},
};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use crate::{CLIENT, rule};

/// Starts a daemon that may open 4,096 descriptors, and lets this process open all that it can.
fn serve(host: &Instance) -> Running {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    host.write("policy.toml", rule("r", "per = 'source'; rate = '3/day'"));
    let arguments = format!("run --policy policy.toml --requests {ENDPOINT} {METRICS}");
    let mut prlimit = host.command("prlimit");
    host.spawn_command(prlimit.arg("--nofile=4096").arg(binary()).args(arguments.split(' ')))
        .serving()
}

/// Opens `count` connections, and sends `bytes` on each.
fn open(host: &Instance, server: &str, count: usize, bytes: &str) -> Vec<TcpStream> {
    let open = |_| {
        let mut stream = TcpStream::connect(server).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        // The daemon may have evicted the connection already.
        let _ = stream.write_all(bytes.as_bytes());
        stream
    };
    host.wire.host.namespace.run(|| (0..count).map(open).collect())
}

fn await_close(mut stream: &TcpStream) {
    let result = stream.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
    assert!(matches!(result, Ok(_) | Err(std::io::ErrorKind::ConnectionReset)), "{result:?}");
}

fn peak_memory_kib(daemon: &Running) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", daemon.id())).unwrap();
    let (_, rest) = status.split_once("VmHWM:").unwrap();
    rest.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn silent_connections_are_closed_and_lock_nobody_out() {
    let host = Instance::new();
    let daemon = serve(&host);
    let mut established = host.connect(ENDPOINT);
    assert_eq!(established.passes(CLIENT, "/", 1), 1);
    for server in [ADDRESS, ENDPOINT] {
        let silent = open(&host, server, 3600, "");
        assert_eq!(Scraper::of(&host).get("/healthz").0, 200);
        assert_eq!(host.connect(ENDPOINT).passes("192.0.2.2", "/", 1), 1);
        daemon.await_log(&format!("closing slow or idle connections to {server}"));
        silent.iter().for_each(await_close);
    }
    // This connection has now been idle for longer than a head may take.
    assert_eq!(established.passes(CLIENT, "/", 9), 2);
}

#[test]
fn unfinished_heads_are_closed_and_take_bounded_memory() {
    let host = Instance::new();
    let daemon = serve(&host);
    let mut established = host.connect(ENDPOINT);
    assert_eq!(established.passes(CLIENT, "/", 1), 1);
    let (before, head) =
        (peak_memory_kib(&daemon), format!("GET /check HTTP/1.1\r\nX: {:x<60000}", ""));
    let slow = open(&host, ENDPOINT, 3400, &head);
    slow.iter().for_each(await_close);
    // All the heads together are 200 MB.
    assert!(peak_memory_kib(&daemon) - before < 120_000, "{before} {}", peak_memory_kib(&daemon));
    assert_eq!(established.passes(CLIENT, "/", 9), 2);
}

#[test]
fn the_oldest_idle_connection_makes_room_for_a_new_one() {
    let host = Instance::new();
    let _daemon = serve(&host);
    let mut oldest = host.connect(ENDPOINT);
    assert_eq!(oldest.passes(CLIENT, "/", 1), 1);
    let answered = |_| {
        let mut proxy = host.connect(ENDPOINT);
        assert_eq!(proxy.get("/", &[]).status, 404);
        proxy
    };
    let mut idle = Vec::from_iter((0..3600).map(answered));
    await_close(oldest.stream());
    assert_eq!(idle[100].passes(CLIENT, "/", 9), 2);
}
