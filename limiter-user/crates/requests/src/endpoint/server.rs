//! HTTP/1 for proxies: connections are kept alive, and bounded in number and in what they buffer.

use std::{
    convert::Infallible,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, StatusCode, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use nix::sys::{
    resource::{Resource, getrlimit, setrlimit},
    socket::{self, Backlog},
};
use tokio::{net::TcpListener, sync::Semaphore, time::sleep};

use super::{
    Endpoint,
    answer::{self, Dialect},
};

const MAX_CONNECTIONS: u64 = 16_384;
/// Descriptors that are left for the rest of the daemon.
const SPARE_FILES: u64 = 512;
/// Twice what nginx takes from a client by default.
const MAX_HEAD_BYTES: usize = 64 << 10;
/// Longer than proxies keep an idle connection, so that they never send on one that is closing.
const IDLE: Duration = Duration::from_secs(150);

pub fn listen(address: SocketAddr) -> Result<std::net::TcpListener> {
    let listen = || {
        let listener = std::net::TcpListener::bind(address)?;
        // The usual queue of 128 would make a proxy's burst of new connections time out.
        socket::listen(&listener, Backlog::MAXCONN)?;
        listener.set_nonblocking(true).map(|()| listener)
    };
    listen().with_context(|| format!("cannot listen on {address}; give --requests another address"))
}

/// How many connections there can be, once the limit on open files has been raised to suit.
pub fn make_room() -> usize {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    let wanted = hard.min(MAX_CONNECTIONS + SPARE_FILES).max(soft);
    let files = setrlimit(Resource::RLIMIT_NOFILE, wanted, hard).map_or(soft, |()| wanted);
    files.saturating_sub(SPARE_FILES).clamp(files.min(64), MAX_CONNECTIONS) as usize
}

pub async fn serve(listener: TcpListener, endpoint: Arc<Endpoint>) {
    let seats = Arc::new(Semaphore::new(endpoint.connections));
    while let Ok(seat) = seats.clone().acquire_owned().await {
        let Ok((stream, peer)) = listener.accept().await else {
            sleep(Duration::from_millis(10)).await;
            continue;
        };
        let _ = stream.set_nodelay(true);
        let endpoint = endpoint.clone();
        tokio::spawn(async move {
            let (endpoint, peer) = (&*endpoint, peer.ip().to_canonical());
            // A stranger gets one answer and little time, so that it cannot keep a proxy's seat.
            let is_proxy = endpoint.believes(peer);
            let service = service_fn(|request: Request<_>| async move {
                Ok::<_, Infallible>(route(endpoint, peer, request.map(drop)).await.map(Full::new))
            });
            let _ = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(if is_proxy { IDLE } else { Duration::from_secs(1) })
                .keep_alive(is_proxy)
                .max_buf_size(MAX_HEAD_BYTES)
                .writev(false)
                .serve_connection(TokioIo::new(stream), service)
                .await;
            drop(seat);
        });
    }
}

/// Some proxies ask with the client's own method, so any will do.
async fn route(endpoint: &Endpoint, peer: IpAddr, request: Request<()>) -> Response<Bytes> {
    match request.uri().path() {
        "/check" => endpoint.check(peer, request.headers(), Dialect::Plain).await,
        "/check/nginx" => endpoint.check(peer, request.headers(), Dialect::Nginx).await,
        _ => answer::fault(StatusCode::NOT_FOUND, "Ask /check, or /check/nginx."),
    }
}
