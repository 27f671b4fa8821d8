//! Serves `/metrics` and `/healthz`, at a bounded cost however often they are requested.

mod cache;
mod metrics;

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, ensure};
use bytes::Bytes;
use cache::Cache;
use hyper::{
    Method, Request, Response, StatusCode,
    header::{ALLOW, CONTENT_TYPE, HeaderValue},
};
use limiter_host::{kernel::Pins, report::Status};
use limiter_requests::server::{Handler, Limits, Server};
use metrics::{Metrics, Occupancy};
use prometheus_client::encoding::prometheus_text;
use tokio::{
    sync::{Mutex, Semaphore},
    task::{JoinHandle, spawn_blocking},
    time::sleep,
};

const TEXT: &str = "text/plain; charset=utf-8";
const LIMITS: Limits =
    Limits { connections: 256, head_bytes: 16 << 10, timeout: Duration::from_secs(15) };
/// The least time between two answers.
const PACE: Duration = Duration::from_millis(5);
const MAX_THREADS: usize = 64;
/// Counters are cheap to read, while occupancy takes a scan of every table.
const COUNTERS_LIFETIME: Duration = Duration::from_millis(100);
const OCCUPANCY_LIFETIME: Duration = Duration::from_secs(10);

pub(crate) struct Exporter(Server);

/// Renders pages on blocking threads, at a bounded rate.
struct Renderer {
    pages: Arc<Pages>,
    pace: Mutex<()>,
    threads: Arc<Semaphore>,
}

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
    pub(crate) fn bind(address: SocketAddr) -> Result<Self> {
        Server::bind(address, "--metrics", LIMITS).map(Self)
    }

    /// Serves in a background task. Aborting that task frees the address.
    pub(crate) fn start(
        self,
        pins: Option<Pins>,
        status: impl Fn() -> Result<Status> + Send + Sync + 'static,
        reload_failures: impl Fn() -> u64 + Send + Sync + 'static,
    ) -> JoinHandle<()> {
        let pages = Arc::new(Pages {
            pins,
            status: Box::new(status),
            reload_failures: Box::new(reload_failures),
            health: Cache::new(COUNTERS_LIFETIME),
            metrics: Cache::new(COUNTERS_LIFETIME),
            occupancy: Cache::new(OCCUPANCY_LIFETIME),
        });
        let threads = Arc::new(Semaphore::new(MAX_THREADS));
        let renderer = Arc::new(Renderer { pages, pace: Mutex::new(()), threads });
        tracing::info!("serving http://{}/metrics", self.0.address);
        tokio::spawn(async move { self.0.serve(renderer).await })
    }
}

impl Handler for Renderer {
    fn keeps_alive(&self, _: IpAddr) -> bool {
        false
    }

    async fn answer(&self, _: IpAddr, request: Request<()>) -> Response<Bytes> {
        let turn = self.pace.lock().await;
        sleep(PACE).await;
        drop(turn);
        // The thread holds the permit, so work that outlasts its connection still counts.
        let (permit, pages) = (self.threads.clone().acquire_owned().await, self.pages.clone());
        let rendered = spawn_blocking(move || (pages.render(request), permit).0).await;
        rendered.unwrap_or_else(|why| {
            respond(StatusCode::SERVICE_UNAVAILABLE, TEXT, format!("{why}\n"))
        })
    }
}

impl Pages {
    fn render(&self, request: Request<()>) -> Response<Bytes> {
        if ![Method::GET, Method::HEAD].contains(request.method()) {
            let mut refusal = respond(StatusCode::METHOD_NOT_ALLOWED, TEXT, "use GET\n");
            refusal.headers_mut().insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
            return refusal;
        }
        let (page, kind) = match request.uri().path() {
            "/metrics" => (self.metrics.get(|| self.metrics()), prometheus_text::CONTENT_TYPE),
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
        let (status, reload_failures) = ((self.status)()?, (self.reload_failures)());
        Ok(Metrics { status, occupancy, reload_failures }.into_text()?.into())
    }

    fn health(&self) -> Result<Bytes> {
        let Status { interfaces, problems, .. } = (self.status)()?;
        ensure!(problems.is_empty(), "{}", problems.join("; "));
        ensure!(!interfaces.is_empty() || self.pins.is_none(), "no interface is guarded");
        let unguarded = interfaces.iter().filter(|interface| !interface.attached);
        let unguarded = Vec::from_iter(unguarded.map(ToString::to_string));
        ensure!(unguarded.is_empty(), "not guarded: {}", unguarded.join(", "));
        Ok("ok\n".into())
    }
}

fn respond(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response<Bytes> {
    let mut response = Response::new(body.into());
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}
