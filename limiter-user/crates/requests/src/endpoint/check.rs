//! One request's way: the judge, the fleet's store if need be, a wait, and the answer.

use std::{net::IpAddr, sync::atomic::Ordering::Relaxed, time::Duration};

use bytes::Bytes;
use hyper::{HeaderMap, Response, StatusCode};

use super::{
    Endpoint,
    answer::{self, Dialect},
    moment,
};
use crate::{Decision, Question, Step};

/// Gives back the room that is held for a request, if the proxy hangs up on it.
struct Pending<'a>(&'a Endpoint, Option<Decision>);

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if let Some(decision) = self.1.take() {
            self.0.with_judge(|judge, at| judge.abandon(decision, at));
        }
    }
}

impl Endpoint {
    pub(super) async fn check(
        &self,
        peer: IpAddr,
        headers: &HeaderMap,
        dialect: Dialect,
    ) -> Response<Bytes> {
        // What passed after the last save would be forgotten. The process is about to end.
        if self.closed.load(Relaxed) {
            return std::future::pending().await;
        }
        let question = Question { peer, headers, may_wait: self.waiting.available_permits() > 0 };
        let (step, at) = self.with_judge(|judge, at| (judge.ask(&question, at), at));
        let (decision, at) = match step {
            Step::Decided(decision) => (decision, at),
            Step::Pending(decision) => (self.ask_store(decision, at.unix).await, moment()),
            Step::Stranger => {
                self.journal.stranger(peer, at.now);
                return answer::fault(StatusCode::FORBIDDEN, "Only a listed proxy may ask.");
            }
        };
        if let Some(blamed) = decision.refusal() {
            let id = self.journal.refusal(&decision, blamed, at.now);
            return answer::refused(&decision, blamed, id, dialect, at.unix);
        }
        for claim in decision.claims.iter().filter(|claim| claim.nears_quota) {
            self.journal.nearing_quota(claim, at.now);
        }
        if let delay @ 1.. = decision.delay() {
            let _place = self.waiting.try_acquire();
            tokio::time::sleep(Duration::from_nanos(delay)).await;
        }
        answer::passed(&decision, at.unix)
    }

    async fn ask_store(&self, decision: Decision, unix: u64) -> Decision {
        let mut pending = Pending(self, Some(decision));
        let grants = match (&self.redis, &pending.1) {
            (Some(redis), Some(decision)) => redis.charge(&decision.claims, unix).await,
            _ => Vec::new(),
        };
        let decision = pending.1.take().expect("only this takes it");
        self.with_judge(|judge, at| judge.resume(decision, &grants, at))
    }
}
