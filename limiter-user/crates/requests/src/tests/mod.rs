//! The judge, on a clock that the tests move.

mod counting;
mod keeping;
mod sharing;

use hyper::{HeaderMap, header::HeaderName};
use limiter_engine::compile::{Moment, TableSize};
use limiter_policy::{MILLISECOND as MS, Policy, SECOND};

use super::*;

const HOUR: u64 = 3600 * SECOND;
/// 2027-01-15 08:00 UTC.
const START: u64 = 1_800_000_000 * SECOND;

struct Court {
    judge: Judge,
    at: Moment,
}

impl Court {
    fn new(policy: &str) -> Self {
        Self::resuming(policy, &Saved::default(), Moment::unix(START))
    }

    fn resuming(policy: &str, saved: &Saved, at: Moment) -> Self {
        let mut court = Self { judge: Judge::new(TableSize::new(1024).unwrap()), at };
        court.load(policy, saved);
        court
    }

    /// Returns the rules whose buckets are said to start full.
    fn load(&mut self, policy: &str, saved: &Saved) -> Vec<String> {
        let requests = policy.parse::<Policy>().unwrap_or_else(|it| panic!("{it}")).requests;
        let fresh = self.judge.changes(&requests).into_iter().filter(|it| it.buckets_start_full);
        let mut rng = fastrand::Rng::with_seed(self.at.now);
        self.judge.load(&requests, saved, || rng.u64(..), self.at);
        fresh.map(|change| change.name.to_string()).collect()
    }

    fn reload(&mut self, policy: &str) -> Vec<String> {
        self.load(policy, &Saved::default())
    }

    fn wait(&mut self, time: u64) {
        self.at = Moment { now: self.at.now + time, unix: self.at.unix + time };
    }

    /// `request` is a client, a method and a target, and then headers as `name=value`.
    fn step(&mut self, request: &str) -> Step {
        let mut words = request.split(' ');
        let forwarded = ["x-forwarded-for", "x-forwarded-method", "x-forwarded-uri"];
        let forwarded = Vec::from_iter(forwarded.into_iter().zip(&mut words));
        let mut headers = HeaderMap::new();
        for (name, value) in forwarded.into_iter().chain(words.filter_map(|it| it.split_once('=')))
        {
            let value = value.replace('+', " ").parse().unwrap();
            headers.append(name.parse::<HeaderName>().unwrap(), value);
        }
        let question = Question { peer: [127, 0, 0, 1].into(), headers: &headers, may_wait: true };
        self.judge.ask(&question, self.at)
    }

    /// With the fleet's store down.
    fn ask(&mut self, request: &str) -> Decision {
        match self.step(request) {
            Step::Decided(decision) => decision,
            Step::Pending(decision) => self.judge.resume(decision, &[], self.at),
            Step::Stranger => panic!("loopback is a proxy"),
        }
    }

    fn offenders(&mut self) -> Vec<String> {
        let queued = std::mem::take(&mut self.judge.ban_queue).by_rule();
        queued.iter().flat_map(|(_, offenders)| offenders).map(ToString::to_string).collect()
    }

    fn passes(&mut self, request: &str, count: usize) -> usize {
        (0..count).filter(|_| self.ask(request).refusal().is_none()).count()
    }
}

/// A rule of that name, with keys separated by semicolons.
fn rule(name: &str, keys: &str) -> String {
    format!("[[request]]\nname = '{name}'\n{}\n", keys.replace("; ", "\n"))
}

/// Each of them lets four requests of a cost of one through at once.
const ALLOWANCES: [&str; 5] = [
    "rate = '4/min'",
    "rate = '4/min'; algorithm = 'fixed-window'",
    "rate = '4/min'; algorithm = 'sliding-window'",
    "rate = '4/min'; algorithm = 'sliding-log'",
    "quota = '4/month'; timezone = 'Asia/Kolkata'",
];

const ANYONE: &str = "192.0.2.1 GET /";
