//! Handles one check: asks the limiter and Redis, applies any delay, and answers.

use std::{net::IpAddr, sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use hyper::{HeaderMap, Request, Response, StatusCode};

use super::{
    Endpoint,
    answer::{self, Format},
    moment,
};
use crate::{CheckRequest, Decision, Step, lock, server::Handler};

/// Releases the tokens that are reserved for a request, if the proxy disconnects first.
struct Pending<'a>(&'a Endpoint, Option<Decision>);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Some(decision) = self.1.take() {
            self.0.with_limiter(|limiter, at| limiter.abandon(decision, at));
        }
    }
}

impl Handler for Endpoint {
    /// An untrusted peer gets one answer, so that it cannot occupy a proxy's connection slot.
    fn keeps_alive(&self, peer: IpAddr) -> bool {
        lock(&self.limiter).trusts(peer)
    }

    /// Accepts any method, because some proxies ask with the client's own.
    async fn answer(&self, peer: IpAddr, request: Request<()>) -> Response<Bytes> {
        match request.uri().path() {
            "/check" => self.check(peer, request.headers(), Format::Plain).await,
            "/check/nginx" => self.check(peer, request.headers(), Format::Nginx).await,
            _ => answer::error(StatusCode::NOT_FOUND, "Ask /check, or /check/nginx."),
        }
    }
}

impl Endpoint {
    async fn check(&self, peer: IpAddr, headers: &HeaderMap, format: Format) -> Response<Bytes> {
        // The process is about to exit, and a request that passed now would not be saved.
        if self.closed.load(Relaxed) {
            return std::future::pending().await;
        }
        let request =
            CheckRequest { peer, headers, may_wait: self.delay_slots.available_permits() > 0 };
        let (step, at) = self.with_limiter(|limiter, at| (limiter.ask(&request, at), at));
        let (decision, at) = match step {
            Step::Decided(decision) => (decision, at),
            Step::Pending(decision) => (self.ask_redis(decision, at.unix).await, moment()),
            Step::UntrustedPeer => {
                self.log.untrusted_peer(peer, at.now);
                return answer::error(StatusCode::FORBIDDEN, "Only a listed proxy may ask.");
            }
        };
        if let Some(refusal) = decision.refusal() {
            let id = self.log.refusal(&decision, refusal, at.now);
            return answer::refused(&decision, refusal, id, format, at.unix);
        }
        for check in decision.checks.iter().filter(|check| check.nears_quota) {
            self.log.nearing_quota(check, at.now);
        }
        if let delay @ 1.. = decision.delay() {
            let _slot = self.delay_slots.try_acquire();
            tokio::time::sleep(Duration::from_nanos(delay)).await;
        }
        answer::passed(&decision, at.unix)
    }

    async fn ask_redis(&self, decision: Decision, unix: u64) -> Decision {
        let mut pending = Pending(self, Some(decision));
        let grants = match (&self.redis, &pending.1) {
            (Some(redis), Some(decision)) => redis.charge(&decision.checks, unix).await,
            _ => Vec::new(),
        };
        let decision = pending.1.take().expect("only this takes it");
        self.with_limiter(|limiter, at| limiter.resume(decision, &grants, at))
    }
}
