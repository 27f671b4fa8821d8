//! The connection to etcd: one member at a time, and the next when that one fails.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use anyhow::{Context, Error, Result, anyhow};
use etcd_client::{Client, ConnectOptions, GetOptions, KeyValue, Txn, TxnResponse};
use limiter_policy::printable;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::{Access, Endpoint, Mirror};

/// How long a member may take over one call.
pub(super) const CALL: Duration = Duration::from_secs(3);
/// How long [`Etcd::retry`] goes on: enough for etcd to elect a leader.
const PATIENCE: Duration = Duration::from_secs(5);
/// etcd hangs up on a client that pings more often than every five seconds.
const PING: Duration = Duration::from_secs(10);
/// etcd takes 128 operations in a transaction by default. This leaves a few to spare.
pub(super) const MOST_WRITES: usize = 120;
const PAGE: i64 = 1000;
/// A page may hold many values of etcd's greatest size, if hosts misbehave.
pub(super) const LARGEST_ANSWER: usize = 256 << 20;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub value: Vec<u8>,
    /// The store's revision when it was last written.
    pub revision: i64,
    /// The etcd lease that it ends with, or zero.
    pub lease: i64,
}

/// By what follows the prefix in their keys.
pub type Entries = BTreeMap<String, Entry>;

impl Entry {
    pub(super) fn named(prefix: &str, pair: &KeyValue) -> (String, Self) {
        let name = String::from_utf8_lossy(pair.key().get(prefix.len()..).unwrap_or_default());
        let (revision, lease) = (pair.mod_revision(), pair.lease());
        (name.into_owned(), Self { value: pair.value().into(), revision, lease })
    }
}

/// Clones share one connection.
#[derive(Clone)]
pub struct Etcd(Arc<Inner>);

struct Inner {
    endpoints: Vec<Endpoint>,
    options: ConnectOptions,
    line: watch::Sender<Line>,
}

/// A connection, and how many came before it.
#[derive(Clone)]
pub(super) struct Line {
    pub client: Client,
    turn: usize,
}

/// A failure that another member, or a later try, may not have.
#[derive(Debug)]
struct Unreachable(String);

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Unreachable {}

impl Etcd {
    /// Reads the credentials. It waits for no member: the first call connects.
    pub async fn open(access: &Access) -> Result<Self> {
        let mut endpoints = access.endpoints()?;
        // So that a fleet spreads over the members.
        fastrand::shuffle(&mut endpoints);
        let mut options = ConnectOptions::new()
            .with_connect_timeout(CALL)
            .with_keep_alive(PING, CALL)
            .with_keep_alive_while_idle(false)
            .with_require_leader(true);
        if let Some(tls) = access.tls()? {
            options = options.with_tls(tls);
        }
        let client = Client::connect([endpoints[0].to_string()], Some(options.clone())).await;
        let client = client.map_err(|error| {
            anyhow!("cannot use the credentials: {}; issue them again", cause(&error))
        })?;
        let line = watch::Sender::new(Line { client, turn: 0 });
        Ok(Self(Arc::new(Inner { endpoints, options, line })))
    }

    pub fn endpoints(&self) -> &[Endpoint] {
        &self.0.endpoints
    }

    /// One try. If the member fails, it is not known whether a write took effect.
    pub async fn call<T, F>(&self, request: impl FnOnce(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        self.call_within(CALL, request).await
    }

    async fn call_within<T, F>(
        &self,
        time: Duration,
        request: impl FnOnce(Client) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let line = self.0.line.borrow().clone();
        self.on(&line, time, request(line.client.clone())).await
    }

    /// Tries every member, for some seconds. The request must be safe to make twice.
    pub async fn retry<T, F>(&self, request: impl FnMut(Client) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        self.retry_within(CALL, request).await
    }

    pub(super) async fn retry_within<T, F>(
        &self,
        time: Duration,
        mut request: impl FnMut(Client) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let (start, mut tries) = (Instant::now(), 0);
        loop {
            let result = self.call_within(time, &mut request).await;
            tries += 1;
            let all_tried = tries >= self.0.endpoints.len();
            if !result.as_ref().is_err_and(Self::is_unreachable)
                || all_tried && start.elapsed() >= PATIENCE
            {
                return result;
            }
            if all_tried {
                sleep(Duration::from_millis(200)).await;
            }
        }
    }

    /// Whether the store gave no answer, as opposed to a refusal.
    pub fn is_unreachable(error: &Error) -> bool {
        error.is::<Unreachable>()
    }

    pub async fn get(&self, key: &str) -> Result<Option<Entry>> {
        let answer = self.retry(|mut client| async move { client.get(key, None).await }).await?;
        Ok(answer.kvs().first().map(|pair| Entry::named(key, pair).1))
    }

    pub async fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.retry(|mut client| async move { client.put(key, value, None).await }).await.map(drop)
    }

    /// Retried, so a comparison may fail for the sake of this very transaction's first try.
    pub async fn txn(&self, txn: &Txn) -> Result<TxnResponse> {
        self.retry(|mut client| async move { client.txn(txn.clone()).await }).await
    }

    /// All that is under `prefix`, and the one revision at which it was so.
    pub async fn list(&self, prefix: &str) -> Result<(Entries, i64)> {
        let mut end = prefix.as_bytes().to_vec();
        *end.last_mut().context("the prefix is empty")? += 1;
        let (mut entries, mut revision, mut from) = (Entries::new(), 0, Vec::from(prefix));
        loop {
            let page = GetOptions::new().with_range(&*end).with_limit(PAGE).with_revision(revision);
            let read = |client: Client| {
                let mut pairs = client.kv_client().max_decoding_message_size(LARGEST_ANSWER);
                let (from, page) = (from.clone(), page.clone());
                async move { pairs.get(from, Some(page)).await }
            };
            let page = self.retry(read).await?;
            if revision == 0 {
                revision = page.header().context("the store's answer has no header")?.revision();
            }
            entries.extend(page.kvs().iter().map(|pair| Entry::named(prefix, pair)));
            match page.kvs().last().filter(|_| page.more()) {
                Some(last) => from = [last.key(), &[0]].concat(),
                None => return Ok((entries, revision)),
            }
        }
    }

    /// Keeps a copy of all that is under `prefix`, until the copy is dropped.
    pub fn mirror(&self, prefix: impl Into<String>) -> Mirror {
        Mirror::start(self.clone(), prefix.into())
    }

    /// The connection in use, which changes when its member fails.
    pub(super) fn line(&self) -> watch::Receiver<Line> {
        self.0.line.subscribe()
    }

    /// Awaits an answer on `line`, and moves to the next member if none comes.
    pub(super) async fn on<T>(
        &self,
        line: &Line,
        time: Duration,
        answer: impl Future<Output = Result<T, etcd_client::Error>>,
    ) -> Result<T> {
        let Inner { endpoints, options, line: current } = &*self.0;
        let why = match timeout(time, answer).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => match refusal(&error) {
                Some(refusal) => return Err(refusal),
                None => cause(&error),
            },
            Err(_) => format!("no answer in {time:?}"),
        };
        // A new connection even to the same member, since TCP is slow to notice a healed path.
        let turn = line.turn + 1;
        let next = endpoints[turn % endpoints.len()].to_string();
        let client = Client::connect([next], Some(options.clone())).await?;
        current.send_if_modified(|current| {
            let first_to_notice = current.turn == line.turn;
            if first_to_notice {
                *current = Line { client, turn };
            }
            first_to_notice
        });
        let member = &endpoints[line.turn % endpoints.len()];
        let remedy = match why.to_lowercase().contains("certificate") {
            true => {
                "; use credentials of this store's authority, and the URL that `setup` was given"
            }
            false => "",
        };
        Err(Unreachable(format!("cannot reach the store at {member}: {why}{remedy}")).into())
    }
}

/// What the store has said, if asking again would get the same answer.
fn refusal(error: &etcd_client::Error) -> Option<Error> {
    // gRPC's status codes, whose type etcd-client does not export.
    const DENIED: i32 = 7;
    const PASSING: [i32; 5] = [1, 2, 4, 13, 14];
    let etcd_client::Error::GRpcStatus(status) = error else { return None };
    match status.code().into() {
        code if PASSING.contains(&code) => None,
        // Some user or role was changed while the call was on its way.
        _ if status.message().ends_with("is old") => None,
        DENIED => Some(anyhow!(
            "the store denies permission: this credential is revoked, or is for another role or host"
        )),
        _ => Some(anyhow!("the store refuses: {}", cause(error))),
    }
}

fn cause(error: &etcd_client::Error) -> String {
    let root = |error: &(dyn std::error::Error + 'static)| {
        let chain = std::iter::successors(error.source(), |error| error.source());
        chain.last().map(ToString::to_string)
    };
    printable(&match error {
        etcd_client::Error::GRpcStatus(status) => {
            root(status).unwrap_or_else(|| status.message().into())
        }
        etcd_client::Error::TransportError(inner) => root(inner).unwrap_or(inner.to_string()),
        other => other.to_string(),
    })
}

/// For a command that talks to the store and ends. It stays on this thread, and so in its
/// network namespace.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}
