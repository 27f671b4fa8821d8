//! Serves the decision on requests to proxies, on threads of its own.

mod answer;
mod check;
mod journal;
pub mod redis;
mod server;

use std::{
    mem,
    net::{IpAddr, SocketAddr, TcpListener},
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::Result;
use journal::Journal;
use limiter_engine::{
    compile::{Moment, TableSize},
    report::RuleChange,
};
use limiter_host::{
    kernel,
    report::{AdaptiveRate, RequestTally},
    store::Store,
};
use limiter_policy::{
    Prefix, Rate, RuleName, SECOND,
    request::{RequestRule, Requests},
};
use tokio::{runtime, sync::Semaphore};
use tracing::{info, warn};

use self::redis::{Redis, RedisAccess};
use crate::{Judge, Saved};

/// What a crash can lose.
const SAVE_EVERY: Duration = Duration::from_secs(5);
/// Buckets that forget sooner than this are saved only when the daemon stops.
const WORTH_SAVING_NS: u64 = 60 * SECOND;

pub struct Endpoint {
    judge: Mutex<Judge>,
    redis: Option<Arc<Redis>>,
    listener: TcpListener,
    connections: usize,
    journal: Journal,
    /// Places for requests that are held back, each of which keeps a connection busy.
    waiting: Semaphore,
    store: Store,
    /// What the last daemon left, until the first load takes it. Its lock is held through each
    /// load and each save, which keeps them apart.
    disk: Mutex<Option<Saved>>,
    closed: AtomicBool,
    /// Whether anything but traffic has changed since the last save.
    unsaved: AtomicBool,
}

impl Endpoint {
    /// Takes the address, and answers nobody yet.
    pub fn bind(
        address: SocketAddr,
        redis: &RedisAccess,
        table_size: TableSize,
        shadow: bool,
        store: Store,
    ) -> Result<Arc<Self>> {
        let (connections, mut judge) = (server::make_room(), Judge::new(table_size));
        judge.shadow = shadow;
        Ok(Arc::new(Self {
            judge: Mutex::new(judge),
            redis: Redis::new(redis, secret())?.map(Arc::new),
            listener: server::listen(address)?,
            connections,
            journal: Journal::start(),
            waiting: Semaphore::new(connections / 4),
            disk: Mutex::new(Some(crate::saved::read(&store)?)),
            closed: AtomicBool::new(false),
            unsaved: AtomicBool::new(false),
            store,
        }))
    }

    /// Answers from now until the process ends.
    pub fn serve(self: &Arc<Self>) -> Result<()> {
        // The proxy does several times the work for each request, and needs the other cores.
        let workers = thread::available_parallelism().map_or(1, |it| (it.get() / 2).clamp(1, 8));
        let mut runtime = runtime::Builder::new_multi_thread();
        let runtime =
            runtime.worker_threads(workers).thread_name("requests").enable_all().build()?;
        let (server, housekeeper, (ready, readiness)) =
            (self.clone(), self.clone(), mpsc::channel());
        let serving = async move {
            if let Some(redis) = server.redis.clone() {
                redis.connect().await;
                tokio::spawn(async move { redis.maintain().await });
            }
            let listener = server.listener.try_clone().and_then(tokio::net::TcpListener::from_std);
            let _ = ready.send(listener.map(|it| tokio::spawn(server::serve(it, server))));
            std::future::pending::<()>().await
        };
        thread::spawn(move || runtime.block_on(serving));
        readiness.recv()??;
        thread::spawn(move || housekeeper.keep_house());
        info!("answering proxies at http://{}/check", self.listener.local_addr()?);
        Ok(())
    }

    /// The clock is read under the lock, so the judge never sees it go back.
    fn with_judge<T>(&self, work: impl FnOnce(&mut Judge, Moment) -> T) -> T {
        let mut judge = lock(&self.judge);
        work(&mut judge, moment())
    }

    fn change<T>(&self, work: impl FnOnce(&mut Judge, Moment) -> T) -> T {
        let result = self.with_judge(work);
        self.unsaved.store(true, Relaxed);
        result
    }

    fn believes(&self, peer: IpAddr) -> bool {
        lock(&self.judge).believes(peer)
    }

    pub fn has_redis(&self) -> bool {
        self.redis.is_some()
    }

    pub fn changes(&self, requests: &Requests) -> Vec<RuleChange> {
        lock(&self.judge).changes(requests)
    }

    /// Each request sees wholly the old rules or wholly the new.
    pub fn load(&self, requests: &Requests) {
        let mut disk = lock(&self.disk);
        let saved = disk.take().unwrap_or_default();
        self.change(|judge, at| judge.load(requests, &saved, secret, at));
    }

    /// Runs a rule at another rate until the next load.
    pub fn set_rate(&self, rule: &RuleName, rate: Rate) -> Result<()> {
        let _no_save = lock(&self.disk);
        self.change(|judge, at| judge.set_rate(rule, rate, at))
    }

    /// The kill switch.
    pub fn set_disabled(&self, disabled: bool) {
        let before = mem::replace(&mut lock(&self.judge).disabled, disabled);
        self.unsaved.fetch_or(before != disabled, Relaxed);
    }

    pub fn is_disabled(&self) -> bool {
        lock(&self.judge).disabled
    }

    /// Disables or enables one rule. Says whether there is such a rule.
    pub fn switch(&self, rule: &RuleName, disabled: bool) -> bool {
        self.change(|judge, _| judge.switch(rule, disabled))
    }

    pub fn enable_all(&self) {
        self.change(|judge, _| judge.enable_all());
    }

    pub fn tally(&self) -> RequestTally {
        let tally = lock(&self.judge).tally();
        RequestTally { redis_up: self.redis.as_deref().map(Redis::is_up), ..tally }
    }

    pub fn adaptive_rates(&self) -> Vec<AdaptiveRate> {
        lock(&self.judge).adaptive_rates()
    }

    /// The addresses that have earned a ban since this was last asked, by rule.
    pub fn take_offenders(&self) -> Vec<(Arc<RequestRule>, Vec<Prefix>)> {
        let queue = mem::take(&mut lock(&self.judge).ban_queue);
        if queue.overflowed > 0 {
            warn!(
                "the ban queue was full, so {} bans by request rules were skipped; \
                 a client that keeps ignoring its refusals will still be banned",
                queue.overflowed
            );
        }
        queue.by_rule()
    }

    /// Stops deciding, and saves all that has been spent.
    pub fn close(&self) -> Result<()> {
        self.closed.store(true, Relaxed);
        let _disk = lock(&self.disk);
        self.save(0)
    }

    fn save(&self, memory: u64) -> Result<()> {
        crate::saved::save(
            &self.store,
            &Judge::save(memory, |work| {
                self.with_judge(work);
                thread::yield_now();
            }),
        )
    }

    fn keep_house(&self) {
        let (mut passed, mut failing) = (0, false);
        for second in 1.. {
            thread::sleep(Duration::from_secs(1));
            self.with_judge(|judge, at| judge.sweep(at.now));
            let _disk = lock(&self.disk);
            if second % SAVE_EVERY.as_secs() != 0 || self.closed.load(Relaxed) {
                continue;
            }
            let before = mem::replace(&mut passed, self.tally().passed);
            if self.unsaved.swap(false, Relaxed) || passed != before || failing {
                let failure = self.save(WORTH_SAVING_NS).err();
                if let Some(why) = failure.as_ref().filter(|_| !failing) {
                    warn!("request quotas will not outlast a restart: {why:#}");
                }
                failing = failure.is_some();
            }
        }
    }
}

/// The judge's clock starts far from zero, since saved buckets may date from before this boot.
fn moment() -> Moment {
    let at = kernel::moment();
    Moment { now: at.now + (1 << 60), ..at }
}

fn secret() -> u64 {
    getrandom::u64().expect("Linux gives random numbers")
}

/// A request that panics must not take the endpoint with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
