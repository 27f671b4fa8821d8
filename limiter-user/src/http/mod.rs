//! Serves `/metrics` and `/healthz`, at a cost that no client can raise.

mod cache;
mod metrics;
mod server;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use bytes::Bytes;
use cache::Cache;
use hyper::{
    Method, Request, Response, StatusCode,
    header::{ALLOW, CONTENT_TYPE, HeaderValue},
};
use limiter_host::{kernel::Pins, report::Status};
use metrics::{Occupancy, Page};
use server::Server;

const TEXT: &str = "text/plain; charset=utf-8";
const PROMETHEUS: &str = "text/plain; version=0.0.4; charset=utf-8";
/// Counters are cheap to read. Occupancy takes a walk through every table.
const COUNTERS_LAST: Duration = Duration::from_millis(100);
const OCCUPANCY_LASTS: Duration = Duration::from_secs(10);

pub struct Exporter(Server);

struct Pages {
    /// `None` on a daemon without an interface.
    pins: Option<Pins>,
    status: Box<dyn Fn() -> Result<Status> + Send + Sync>,
    reload_failures: Box<dyn Fn() -> u64 + Send + Sync>,
    health: Cache<Bytes>,
    metrics: Cache<Bytes>,
    occupancy: Cache<Occupancy>,
}

impl Exporter {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        Server::bind(address).map(Self)
    }

    /// Serves in the background, for as long as the runtime lasts.
    pub fn start(
        self,
        pins: Option<Pins>,
        status: impl Fn() -> Result<Status> + Send + Sync + 'static,
        reload_failures: impl Fn() -> u64 + Send + Sync + 'static,
    ) {
        let pages = Arc::new(Pages {
            pins,
            status: Box::new(status),
            reload_failures: Box::new(reload_failures),
            health: Cache::new(COUNTERS_LAST),
            metrics: Cache::new(COUNTERS_LAST),
            occupancy: Cache::new(OCCUPANCY_LASTS),
        });
        tracing::info!("serving http://{}/metrics", self.0.address);
        tokio::spawn(self.0.serve(move |request| pages.answer(request)));
    }
}

impl Pages {
    fn answer(&self, request: Request<()>) -> Response<Bytes> {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut refusal = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n");
            refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return refusal;
        }
        let (page, kind) = match request.uri().path() {
            "/metrics" => (self.metrics.get(|| self.metrics()), PROMETHEUS),
            "/healthz" => (self.health.get(|| self.health()), TEXT),
            _ => return respond(StatusCode::NOT_FOUND, TEXT, "try /metrics or /healthz\n"),
        };
        match page {
            Ok(page) => respond(StatusCode::OK, kind, page),
            Err(why) => respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n")),
        }
    }

    fn metrics(&self) -> Result<Bytes> {
        let occupancy = match &self.pins {
            Some(pins) => self.occupancy.get(|| Occupancy::scan(pins))?,
            None => Occupancy::default(),
        };
        let status = (self.status)()?;
        Ok(Page::new(&status, &occupancy, (self.reload_failures)()).into())
    }

    fn health(&self) -> Result<Bytes> {
        let interfaces = (self.status)()?.interfaces;
        ensure!(!interfaces.is_empty() || self.pins.is_none(), "no interface is guarded");
        let bare = interfaces.iter().filter(|interface| !interface.attached);
        let bare: Vec<_> = bare.map(ToString::to_string).collect();
        ensure!(bare.is_empty(), "not guarded: {}", bare.join(", "));
        Ok("ok\n".into())
    }
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
