//! The daemon: it loads policies and answers the control socket. No packet ever waits for it.
//!
//! One thread, the keeper, makes every change, one at a time. Sockets and signals only post to it.

mod accountant;
mod activity;
mod calls;
pub mod heap;
mod keeper;
mod kernel_half;
mod leases;
mod member;
mod orders;
mod overview;
mod policies;
mod requests;
mod source;
mod steering;
mod supervisor;
mod tenancy;
mod trial;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, atomic::Ordering::Relaxed, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use keeper::{Job, Keeper};
use limiter_engine::compile::TableSize;
use limiter_host::{
    api::{Caller, Change, Reload, Server},
    kernel::{self, Interface, InterfaceEvents, Pins, XdpMode},
    store::Store,
};
use limiter_requests::endpoint::Endpoint;
use member::Member;
pub use member::Membership;
use source::Source;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::spawn_blocking,
};

use crate::http::Exporter;

/// A daemon has `xdp`, an `endpoint`, or both.
pub struct Options {
    pub xdp: Option<Xdp>,
    pub endpoint: Option<Arc<Endpoint>>,
    /// `None` only in a fleet.
    pub policy: Option<PathBuf>,
    pub fleet: Option<Membership>,
    pub shadow: bool,
    pub table_size: Option<TableSize>,
    pub confirm_within: Option<Duration>,
    pub force: bool,
    pub group: Option<String>,
    pub metrics: Option<SocketAddr>,
    pub store: Store,
    pub socket: PathBuf,
}

/// Where the program runs, and where it is pinned.
#[derive(Clone)]
pub struct Xdp {
    pub interfaces: Vec<String>,
    pub mode: XdpMode,
    pub before: Option<PathBuf>,
    pub pins: Pins,
}

impl Options {
    fn pins(&self) -> Option<Pins> {
        self.xdp.as_ref().map(|xdp| xdp.pins.clone())
    }
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: Options) -> Result<()> {
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;

    // All that can be wrong with the request comes before anything is touched.
    let (source, compiled, bundle) = Source::open(&options)?;
    let (jobs, inbox) = mpsc::channel();
    let member = Member::of(&options, &source, &jobs).await?;
    if let Some(xdp) = &options.xdp {
        kernel::require_privilege()?;
        xdp.interfaces.iter().try_for_each(|name| Interface::find(name).map(drop))?;
    }
    let server = Server::bind(&options.socket, options.group.as_deref())?;
    let exporter = options.metrics.map(Exporter::bind).transpose()?;
    let _store = options.store.claim()?;
    let claim = |pins: Pins| {
        let taken = || format!("another daemon is using {}", pins.root().display());
        pins.claim_soon()?.with_context(taken)
    };
    let _pins = options.pins().map(claim).transpose()?;

    let events = InterfaceEvents::subscribe()?;
    let endpoint = options.endpoint.clone();
    let keeper = Keeper::start(options, source, compiled, bundle)?;
    let overview = keeper.overview.clone();
    endpoint.as_ref().map(Endpoint::serve).transpose()?;
    if let Some(exporter) = exporter {
        let (overview, vitals) = (overview.clone(), overview.vitals.clone());
        exporter.start(
            overview.pins.clone(),
            move || overview.status(),
            move || vitals.reload_failures.load(Relaxed),
        );
    }
    if let Some(member) = member {
        member.start(overview.pins.clone());
    }
    tokio::spawn(steering::run(keeper.policies.steered.subscribe(), jobs.clone()));
    let mut keeping = spawn_blocking(move || keeper.work(inbox));
    let wake = jobs.clone();
    thread::spawn(move || keeper::relay(|| events.wait().is_ok(), &wake));

    let post = |change, signal| {
        jobs.send(Job::Change { change, caller: Caller::named(signal), reply: None }).is_ok()
    };
    let callers = jobs.clone();
    let answer = move |request| calls::answer(request, overview.clone(), callers.clone());
    let mut serving = std::pin::pin!(server.serve(answer));
    supervisor::ready();
    loop {
        tokio::select! {
            _ = interrupt.recv() => post(Change::Detach, "SIGINT"),
            _ = hangup.recv() => post(Change::Reload(Reload::default()), "SIGHUP"),
            _ = terminate.recv() => jobs.send(Job::Stop).is_ok(),
            () = &mut serving => unreachable!("the server takes calls for ever"),
            result = &mut keeping => {
                // Lets the answer to a `detach` go out.
                tokio::time::sleep(Duration::from_millis(20)).await;
                if let Some(Err(error)) = endpoint.as_deref().map(Endpoint::close) {
                    tracing::warn!("what requests have spent is lost: {error:#}");
                }
                return result?;
            }
        };
    }
}
