//! HTTP/1 with bounds on the size, time, number and rate of requests.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    net::TcpListener,
    sync::Semaphore,
    task::spawn_blocking,
    time::{sleep, timeout},
};

const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 16 << 10;
/// For a request to arrive, and for the whole exchange.
const HEAD_PATIENCE: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(15);
/// The pause after each connection, which carries one request.
const PACE: Duration = Duration::from_millis(5);

pub struct Server {
    listener: TcpListener,
    pub address: SocketAddr,
}

impl Server {
    pub fn bind(address: SocketAddr) -> Result<Self> {
        let listener = std::net::TcpListener::bind(address).with_context(|| {
            format!("cannot listen on {address}; give --metrics another address")
        })?;
        listener.set_nonblocking(true)?;
        Ok(Self { address: listener.local_addr()?, listener: TcpListener::from_std(listener)? })
    }

    /// `answer` may block. It never sees a request's body.
    pub async fn serve(
        self,
        answer: impl Fn(Request<()>) -> Response<Bytes> + Clone + Send + 'static,
    ) {
        let seats = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(seat) = seats.clone().acquire_owned().await {
            sleep(PACE).await;
            let Ok((stream, _)) = self.listener.accept().await else { continue };
            // A client that hangs up keeps its seat until the work that it asked for is done.
            let (answer, seat) = (answer.clone(), Arc::new(seat));
            let service = service_fn(move |request: Request<Incoming>| {
                let (answer, seat, request) = (answer.clone(), seat.clone(), request.map(drop));
                spawn_blocking(move || {
                    let _seat = seat;
                    answer(request).map(Full::new)
                })
            });
            let exchange = http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEAD_PATIENCE)
                .max_buf_size(MAX_HEAD_BYTES)
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(stream), service);
            tokio::spawn(timeout(PATIENCE, exchange));
        }
    }
}
