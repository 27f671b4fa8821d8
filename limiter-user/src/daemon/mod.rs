//! The daemon: it loads policies and answers the control socket. No packet ever waits for it.
//!
//! One thread, the keeper, makes every change, one at a time. Sockets and signals only post to it.

mod accountant;
mod activity;
mod heap;
mod keeper;
mod leases;
mod member;
mod orders;
mod policies;
mod requests;
mod source;
mod steering;
pub mod supervisor;
mod tenancy;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
        mpsc,
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use keeper::{Job, Keeper};
use member::Member;
pub use member::Membership;
use requests::{Overview, Unpinned};
use source::Source;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Mutex, oneshot},
    task::spawn_blocking,
};

use crate::{
    api::{Answer, Caller, Change, Query, Reload, Request, Server},
    compile::TableSize,
    endpoint::Endpoint,
    http::Exporter,
    kernel::{self, Interface, InterfaceEvents, Pins, XdpMode},
    live,
    store::Store,
};

pub struct Options {
    /// `None` only in a fleet.
    pub policy: Option<PathBuf>,
    pub fleet: Option<Membership>,
    pub interfaces: Vec<String>,
    pub mode: XdpMode,
    pub before: Option<PathBuf>,
    pub shadow: bool,
    pub table_size: Option<TableSize>,
    pub confirm_within: Option<Duration>,
    pub force: bool,
    pub group: Option<String>,
    pub metrics: Option<SocketAddr>,
    pub endpoint: Option<Arc<Endpoint>>,
    /// [`Pins::none`] without an interface.
    pub pins: Pins,
    pub unpinned: Arc<Unpinned>,
    pub store: Store,
    pub socket: PathBuf,
}

/// What the daemon knows and the kernel does not.
#[derive(Default)]
pub struct Vitals {
    pub reload_failures: AtomicU64,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(options: Options) -> Result<()> {
    heap::keep_in_one_piece();
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hangup = signal(SignalKind::hangup())?;

    // All that can be wrong with the request comes before anything is touched.
    let (source, compiled, bundle) = Source::open(&options)?;
    let (jobs, inbox) = mpsc::channel();
    let member = Member::of(&options, &source, &jobs).await?;
    let guards = !options.pins.is_none();
    guards.then(kernel::require_privilege).transpose()?;
    options.interfaces.iter().try_for_each(|name| Interface::find(name).map(drop))?;
    let pins = options.pins.clone();
    let server = Server::bind(&options.socket, options.group.as_deref())?;
    let exporter = options.metrics.map(Exporter::bind).transpose()?;
    let _store = options.store.claim()?;
    let claim = || {
        let taken = || format!("another daemon is using {}", pins.root().display());
        pins.claim_soon()?.with_context(taken)
    };
    let _pins = guards.then(claim).transpose()?;

    let events = InterfaceEvents::subscribe()?;
    let vitals = Arc::new(Vitals::default());
    let (overview, endpoint) = (Overview::of(&options), options.endpoint.clone());
    let keeper = Keeper::start(options, vitals.clone(), source, compiled, bundle)?;
    endpoint.as_ref().map(Endpoint::serve).transpose()?;
    if let Some(exporter) = exporter {
        let overview = overview.clone();
        exporter.start(
            pins.clone(),
            move || overview.status(),
            move || vitals.reload_failures.load(Relaxed),
        );
    }
    if let Some(member) = member {
        member.start();
    }
    tokio::spawn(steering::run(keeper.policies.steered.subscribe(), jobs.clone()));
    let mut keeping = spawn_blocking(move || keeper.work(inbox));
    let wake = jobs.clone();
    thread::spawn(move || keeper::relay(|| events.wait().is_ok(), &wake));

    let post = |change, signal| {
        jobs.send(Job::Change { change, caller: Caller::named(signal), reply: None }).is_ok()
    };
    let callers = jobs.clone();
    let mut serving = std::pin::pin!(server.serve(move |request| handle(
        request,
        pins.clone(),
        overview.clone(),
        callers.clone()
    )));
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

async fn handle(
    request: Request,
    pins: Pins,
    overview: Overview,
    jobs: mpsc::Sender<Job>,
) -> Answer {
    let answer = async {
        match request {
            Request::Query(Query::Status) => {
                Ok(serde_json::to_value(spawn_blocking(move || overview.status()).await??)?)
            }
            Request::Query(_) if pins.is_none() => bail!(Pins::NONE_HERE),
            Request::Query(query) => {
                // The longest list of bans takes some hundred megabytes to build.
                static LISTING: Mutex<()> = Mutex::const_new(());
                let _turn =
                    if matches!(query, Query::Bans) { Some(LISTING.lock().await) } else { None };
                spawn_blocking(move || live::answer(&pins, query, true)).await?
            }
            Request::Change { pin_dir: Some(meant), .. }
                if !pins.is_none() && !pins.are_at(&meant) =>
            {
                bail!(
                    "the daemon on this socket uses {}, not {}, so nothing was changed; \
                 give the --socket and the --pin-dir of one instance",
                    pins.root().display(),
                    meant.display()
                )
            }
            Request::Change { change, caller, .. } => {
                let (reply, outcome) = oneshot::channel();
                let _ = jobs.send(Job::Change { change, caller, reply: Some(reply) });
                Ok(serde_json::to_value(
                    outcome.await.map_err(|_| anyhow!("the daemon is stopping"))??,
                )?)
            }
        }
    };
    answer.await.map_err(|error| format!("{error:#}"))
}
