//! The HTTP/1 server of the request port and the metrics port. Slow and silent clients can neither
//! lock others out of it nor make it use unbounded memory.

mod pool;

use std::{
    convert::Infallible,
    future::poll_fn,
    io::ErrorKind,
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
    pin::pin,
    sync::{Arc, Mutex},
    task::Poll,
    time::Duration,
};

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use nix::{
    errno::Errno,
    sys::socket::{self, Backlog, Shutdown},
};
use pool::{Phase, Pool};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{Instant, sleep, timeout},
};
use tokio_util::io::InspectReader;

use crate::lock;

/// How long a new connection may stay silent, and how long a request's head may take to arrive.
const HEAD_TIMEOUT: Duration = Duration::from_secs(5);
/// hyper's read buffer starts at this size, and keeps any larger size that a request needed.
const SMALL_BUFFER: usize = 8 << 10;
/// How long the accept loop waits for a connection slot or a descriptor before it evicts again.
const RETRY_AFTER: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub struct Limits {
    pub connections: usize,
    pub head_bytes: usize,
    /// How long an answer may take, and how long a connection may be idle after it.
    pub timeout: Duration,
}

pub trait Handler: Send + Sync + 'static {
    /// Returns true if this peer may send more than one request on a connection.
    fn keeps_alive(&self, peer: IpAddr) -> bool;

    fn answer(
        &self,
        peer: IpAddr,
        request: Request<()>,
    ) -> impl Future<Output = Response<Bytes>> + Send;
}

pub struct Server {
    pub address: SocketAddr,
    listener: TcpListener,
    limits: Limits,
}

impl Server {
    /// Call this inside the runtime that will serve. `flag` is the option that sets the address.
    pub fn bind(address: SocketAddr, flag: &str, limits: Limits) -> Result<Self> {
        let bind = || {
            let listener = std::net::TcpListener::bind(address)?;
            // With the usual backlog of 128, a proxy's burst of new connections would time out.
            socket::listen(&listener, Backlog::MAXCONN)?;
            listener.set_nonblocking(true)?;
            TcpListener::from_std(listener)
        };
        let listener = bind()
            .with_context(|| format!("cannot listen on {address}; give {flag} another address"))?;
        Ok(Self { address: listener.local_addr()?, listener, limits })
    }

    /// Frees the address, and makes [`serve`](Self::serve) return.
    pub(crate) fn stop_listening(&self) {
        let _ = socket::shutdown(self.listener.as_raw_fd(), Shutdown::Read);
    }

    pub async fn serve(&self, handler: Arc<impl Handler>) {
        let (limits, slots) = (self.limits, Arc::new(Semaphore::new(self.limits.connections)));
        let pool = Arc::new(Pool::new(self.address, limits.connections));
        loop {
            let (stream, peer) = match self.listener.accept().await {
                Ok(accepted) => accepted,
                // The socket is no longer listening.
                Err(error) if error.kind() == ErrorKind::InvalidInput => return,
                Err(error) => {
                    if error.raw_os_error() == Some(Errno::EMFILE as i32) {
                        pool.make_room();
                    }
                    sleep(RETRY_AFTER).await;
                    continue;
                }
            };
            let mut slot = slots.clone().try_acquire_owned().ok();
            while slot.is_none() {
                pool.make_room();
                let freed = timeout(RETRY_AFTER, slots.clone().acquire_owned()).await;
                slot = freed.ok().and_then(Result::ok);
            }
            let (handler, pool) = (handler.clone(), pool.clone());
            tokio::spawn(async move {
                let (peer, activity) = (peer.ip().to_canonical(), Mutex::default());
                let exchange = exchange(stream, peer, &*handler, limits, &activity);
                supervise(exchange, &activity, &pool, limits).await;
                drop(slot);
            });
        }
    }
}

/// What has happened on one connection.
#[derive(Default)]
struct Activity {
    /// The bytes read since the last answer.
    received: usize,
    /// The most bytes read for one answer.
    largest: usize,
    answers: u64,
    busy: bool,
}

impl Activity {
    fn phase(&self) -> Phase {
        match self {
            Self { busy: true, .. } => Phase::Busy,
            Self { received: 1.., .. } => Phase::Unfinished,
            Self { answers: 0, .. } => Phase::Silent,
            Self { largest: SMALL_BUFFER.., .. } => Phase::IdleWithLargeBuffer,
            _ => Phase::Idle,
        }
    }
}

/// Answers the requests on one connection, and records its `activity`.
async fn exchange(
    stream: TcpStream,
    peer: IpAddr,
    handler: &impl Handler,
    limits: Limits,
    activity: &Mutex<Activity>,
) {
    // A silent connection gets no buffers.
    let _ = (stream.set_nodelay(true), stream.readable().await);
    let stream = InspectReader::new(stream, |bytes| lock(activity).received += bytes.len());
    let service = service_fn(|request: Request<Incoming>| {
        lock(activity).busy = true;
        let answer = handler.answer(peer, request.map(drop));
        async move {
            let response = answer.await.map(Full::new);
            let mut activity = lock(activity);
            let (largest, answers) =
                (activity.largest.max(activity.received), activity.answers + 1);
            *activity = Activity { largest, answers, ..Activity::default() };
            Ok::<_, Infallible>(response)
        }
    });
    let keep_alive = handler.keeps_alive(peer);
    // hyper's own header timeout would also count the time that a connection is idle.
    let _ = http1::Builder::new()
        .header_read_timeout(None)
        .keep_alive(keep_alive)
        .half_close(!keep_alive)
        .max_buf_size(limits.head_bytes)
        .writev(false)
        .serve_connection(TokioIo::new(stream), service)
        .await;
}

/// Runs `exchange` until it ends, stays in one phase for too long, or is evicted from the pool.
async fn supervise(
    exchange: impl Future<Output = ()>,
    activity: &Mutex<Activity>,
    pool: &Pool,
    limits: Limits,
) {
    let (mut exchange, mut deadline) = (pin!(exchange), pin!(sleep(HEAD_TIMEOUT)));
    let (mut seen, mut entry) = (None, None);
    poll_fn(|context| {
        if exchange.as_mut().poll(context).is_ready() {
            return Poll::Ready(());
        }
        let (phase, answers) = {
            let activity = lock(activity);
            (activity.phase(), activity.answers)
        };
        let awaits_head = matches!(phase, Phase::Silent | Phase::Unfinished);
        if seen.replace((phase, answers)) != Some((phase, answers)) {
            let allowed = if awaits_head { HEAD_TIMEOUT } else { limits.timeout };
            deadline.as_mut().reset(Instant::now() + allowed);
            entry = Some(pool.enter(phase, context.waker()));
        }
        let (evicted, late) = (
            entry.as_ref().is_some_and(|entry| entry.is_evicted()),
            deadline.as_mut().poll(context).is_ready(),
        );
        if evicted || late && awaits_head {
            pool.report_closed();
        }
        if evicted || late { Poll::Ready(()) } else { Poll::Pending }
    })
    .await
}
