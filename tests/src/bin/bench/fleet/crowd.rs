//! Measures one real allocator and a real etcd under a thousand hosts. Each host is the daemon's
//! own lease code on its own connection, with a made-up demand and no kernel.

use std::{
    fs,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use limiter_engine::compile::{BudgetId, Share};
use limiter_fleet::{
    Etcd,
    budget::LeaseClient,
    lease::{Demand, HeldLease},
};
use limiter_host::kernel;
use limiter_lab::fleet::Fleet;
use limiter_policy::Unit;
use limiter_tests::daemon::{PATIENCE, binary};
use nix::{
    sys::resource::{Resource, getrlimit, setrlimit},
    unistd::{SysconfVar, sysconf},
};
use tokio::time::{sleep, timeout};

use crate::score::{
    Score,
    Target::{self, AtLeast, AtMost},
};

const HOSTS: usize = 1000;
const MEMBERS: usize = 3;
const RATE: u32 = 2_000_000;
const BUDGET: Share = Share { rate: RATE as u64 * 1_000_000, burst: RATE as u64 };
const SAMPLE: Duration = Duration::from_millis(250);
const SETTLE: Duration = Duration::from_secs(10);
const WATCH: Duration = Duration::from_secs(20);

fn dns() -> BudgetId {
    BudgetId::new("dns", Unit::Packets)
}

/// Returns a host's demand, from nothing to three times an equal share. The demands add up to 150%
/// of the budget.
fn demand(host: usize) -> u64 {
    BUDGET.rate / HOSTS as u64 * (host as u64 % 4)
}

struct Crowd(Arc<Mutex<Vec<HeldLease>>>);

impl Crowd {
    async fn host(self, etcd: Etcd, host: usize) -> Result<()> {
        let mut client = LeaseClient::new(etcd, format!("edge{host}").parse()?);
        let (mut rng, mut stored) = (fastrand::Rng::with_seed(host as u64), Default::default());
        loop {
            let jittered = demand(host) / 100 * rng.u64(95..=105);
            client.report(&Demand::from([(dns(), jittered)]), &stored);
            if let Ok(Some(lease)) = timeout(SAMPLE, client.next()).await {
                (stored, self.0.lock().unwrap()[host]) = (lease.fallbacks(), lease.clone());
                client.enforced(lease);
            }
        }
    }

    /// Returns the number of hosts without a lease, and the fraction of the budget that would carry
    /// packets.
    fn sample(&self) -> Result<(usize, f64)> {
        let (leases, now) = (self.0.lock().unwrap(), kernel::now());
        let shares = leases.iter().map(|lease| {
            let grant = lease.grants.get(&dns()).copied().unwrap_or_default();
            if now < lease.expiry { grant.share } else { grant.fallback }
        });
        let sum: Share = shares.clone().sum();
        ensure!(BUDGET.covers(sum), "{sum:?} is in force, over the budget");
        let used: u64 = shares.enumerate().map(|(host, share)| share.rate.min(demand(host))).sum();
        let unleased = leases.iter().filter(|lease| lease.expiry <= now).count();
        Ok((unleased, used as f64 / BUDGET.rate as f64))
    }
}

/// What the store and the allocator have done so far.
struct Load {
    time: Instant,
    revision: i64,
    bytes: i64,
    store_cpu: f64,
    allocator_cpu: f64,
}

impl Load {
    async fn read(etcd: &Etcd, members: &[u32], allocator: u32) -> Result<Self> {
        let status = etcd.retry(|mut client| async move { client.status().await }).await?;
        Ok(Self {
            time: Instant::now(),
            revision: status.header().context("no header")?.revision(),
            bytes: status.db_size(),
            store_cpu: members.iter().map(|&member| cpu_seconds(member)).sum::<Result<_>>()?,
            allocator_cpu: cpu_seconds(allocator)?,
        })
    }
}

fn cpu_seconds(process: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{process}/stat"))?;
    let fields = stat.rsplit_once(')').context("no name")?.1.split_whitespace();
    let ticks = fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()?;
    Ok(ticks / sysconf(SysconfVar::CLK_TCK)?.context("no clock tick")? as f64)
}

pub fn measure() -> Result<Vec<Score>> {
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    let mut fleet = Fleet::start(&binary(), MEMBERS as u16)?;
    fleet.push(&super::shared(RATE, RATE).replace("100/s", "20/s"), "")?;
    fleet.add_allocator("")?;
    fleet.allocators[0].await_log("leading")?;
    let members: Vec<_> =
        (0..MEMBERS).filter_map(|member| fleet.store.process_id(member)).collect();
    let (allocator, access) = (fleet.allocators[0].process.id(), fleet.store.access(None));

    fleet.store.session(&access, async |etcd| {
        let (crowd, start) =
            (Crowd(Arc::new(vec![HeldLease::default(); HOSTS].into())), Instant::now());
        for host in 0..HOSTS {
            tokio::spawn(Crowd(crowd.0.clone()).host(Etcd::open(&access).await?, host));
        }
        while crowd.sample()?.0 > 0 {
            ensure!(start.elapsed() < PATIENCE, "{} hosts got no lease", crowd.sample()?.0);
            sleep(SAMPLE / 5).await;
        }
        let enrolled = start.elapsed().as_secs_f64();
        sleep(SETTLE).await;

        let (before, mut samples) = (Load::read(&etcd, &members, allocator).await?, Vec::new());
        while before.time.elapsed() < WATCH {
            samples.push(crowd.sample()?);
            sleep(SAMPLE / 5).await;
        }
        let after = Load::read(&etcd, &members, allocator).await?;
        let seconds = (after.time - before.time).as_secs_f64();
        let lapsed = samples.iter().map(|sample| sample.0).max().unwrap_or(HOSTS);
        let used = samples.iter().map(|sample| sample.1).sum::<f64>() / samples.len() as f64;

        let over = || format!("over {seconds:.0} s");
        let load = |what: &str, amount: f64, unit| {
            Score::new(format!("  {what}"), over(), amount / seconds, unit, Target::None)
        };
        Ok(vec![
            Score::new(
                format!("{HOSTS} simulated hosts, without a lease"),
                over(),
                lapsed as f64,
                "",
                AtMost(0.0),
            ),
            Score::new("  budget used", over(), 100.0 * used, "%", AtLeast(97.0)),
            Score::new(
                "  all enrolled, from a cold start",
                String::new(),
                enrolled,
                " s",
                Target::None,
            ),
            load("etcd's transactions", (after.revision - before.revision) as f64, "/s"),
            load("etcd's history grows", (after.bytes - before.bytes) as f64 / 1e3, " kB/s"),
            load("etcd's three members", after.store_cpu - before.store_cpu, " CPUs"),
            load("the allocator", after.allocator_cpu - before.allocator_cpu, " CPUs"),
        ])
    })
}
