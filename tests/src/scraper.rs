//! An HTTP client for a daemon's `--metrics`, on the loopback of its own namespace.

use std::{
    io::{Read, Write},
    net::TcpStream,
};

use limiter_lab::Namespace;

use crate::daemon::{Instance, PATIENCE};

/// The arguments to `run` that a [`Scraper`] expects.
pub const METRICS: &str = "--metrics 127.0.0.1:9469";
pub const ADDRESS: &str = "127.0.0.1:9469";

pub struct Scraper(Namespace);

impl Scraper {
    pub fn of(host: &Instance) -> Self {
        Self(host.wire.host.namespace.clone())
    }

    pub fn connect(&self) -> TcpStream {
        let stream = self.0.run(|| TcpStream::connect(ADDRESS)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream
    }

    /// Sends `request`, and returns the status and the body of the response.
    #[track_caller]
    pub fn exchange(&self, request: &str) -> (u16, String) {
        let (mut stream, mut reply) = (self.connect(), Vec::new());
        // A server that refuses a request stops reading it, and then resets the connection.
        let _ = (stream.write_all(request.as_bytes()), stream.read_to_end(&mut reply));
        let reply = String::from_utf8(reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").expect("an HTTP response");
        (head.split(' ').nth(1).unwrap().parse().unwrap(), body.into())
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> (u16, String) {
        self.exchange(&format!("GET {path} HTTP/1.1\r\nHost: {ADDRESS}\r\n\r\n"))
    }

    /// Returns the value of a series, which must be written with all its labels.
    pub fn value(&self, series: &str) -> Option<u64> {
        let (_, page) = self.get("/metrics");
        page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}
