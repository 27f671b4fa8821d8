//! Runs an etcd cluster, with all of its members in one namespace.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::{Context, Result};
use limiter_fleet::{Access, Etcd};
use nix::sys::signal::Signal;
use tempfile::TempDir;

use super::{Daemon, Namespace};

const READY: &str = "serving client traffic";

/// A member's `ETCD_*` variables.
pub type Settings = Vec<(String, String)>;

/// A running cluster. Its members are killed on drop, and when the thread that started them ends.
pub struct Cluster {
    // Fields drop in order: the processes go before their files.
    members: Vec<Member>,
    program: PathBuf,
    namespace: Namespace,
    files: TempDir,
}

struct Member {
    settings: Settings,
    daemon: Option<Daemon>,
}

impl Cluster {
    /// Starts the `etcd` on `PATH` without TLS, on an `address` that `namespace` owns.
    pub fn start(namespace: &Namespace, address: impl Into<IpAddr>, members: u16) -> Result<Self> {
        Self::with(namespace, Path::new("etcd"), Self::plain_settings(address, members))
    }

    /// Returns the settings of a cluster without TLS, in which member N serves port 2379 + 2N.
    pub fn plain_settings(address: impl Into<IpAddr>, members: u16) -> Vec<Settings> {
        let address = address.into();
        let url = |port| format!("http://{}", SocketAddr::new(address, port));
        let (client, peer) = (|member| url(2379 + 2 * member), |member| url(2380 + 2 * member));
        let all: Vec<_> =
            (0..members).map(|member| format!("m{member}={}", peer(member))).collect();
        let settings = (0..members).map(|member| {
            let settings = [
                ("ETCD_NAME", format!("m{member}")),
                ("ETCD_LISTEN_CLIENT_URLS", client(member)),
                ("ETCD_ADVERTISE_CLIENT_URLS", client(member)),
                ("ETCD_LISTEN_PEER_URLS", peer(member)),
                ("ETCD_INITIAL_ADVERTISE_PEER_URLS", peer(member)),
                ("ETCD_INITIAL_CLUSTER", all.join(",")),
            ];
            settings.map(|(name, value)| (name.to_owned(), value)).into()
        });
        settings.collect()
    }

    /// Starts `program` once for each of `members`, and returns when all of them serve.
    pub fn with(namespace: &Namespace, program: &Path, members: Vec<Settings>) -> Result<Self> {
        let members = members.into_iter().map(|settings| Member { settings, daemon: None });
        // The data is in memory if possible, since on a busy disk etcd's syncs outlast its election
        // timeout.
        let files = TempDir::with_prefix_in("limiter-etcd-", "/dev/shm")
            .or_else(|_| TempDir::with_prefix("limiter-etcd-"))?;
        let mut cluster = Self {
            members: members.collect(),
            program: program.into(),
            namespace: namespace.clone(),
            files,
        };
        cluster.restart_all()?;
        Ok(cluster)
    }

    pub fn url(&self, member: usize) -> &str {
        let mut settings = self.members[member].settings.iter();
        settings.find(|(name, _)| name == "ETCD_ADVERTISE_CLIENT_URLS").map_or("", |(_, url)| url)
    }

    /// Returns the value for `--fleet`.
    pub fn urls(&self) -> String {
        self.access(None).fleet.join(",")
    }

    pub fn access(&self, credentials: Option<&Path>) -> Access {
        let fleet = (0..self.members.len()).map(|member| self.url(member).into()).collect();
        Access { fleet, credentials: credentials.map(Into::into) }
    }

    /// Does `work` with a connection of its own, from inside the cluster's namespace.
    pub fn session<T: Send>(
        &self,
        access: &Access,
        work: impl AsyncFnOnce(Etcd) -> Result<T> + Send,
    ) -> Result<T> {
        self.namespace.run(|| Etcd::session(access, work))
    }

    /// Returns the member that reports itself as the leader. It works only without TLS.
    pub fn leader(&self) -> Result<usize> {
        let leads = |&member: &usize| {
            let access = Access { fleet: vec![self.url(member).into()], credentials: None };
            let status = self.session(&access, async |etcd| {
                etcd.call(|mut client| async move { client.status().await }).await
            });
            status.is_ok_and(|status| {
                status.header().is_some_and(|header| header.member_id() == status.leader())
            })
        };
        (0..self.members.len()).find(leads).context("no member leads")
    }

    /// Compacts away all revisions before the current one. It works only without TLS.
    pub fn compact(&self) -> Result<()> {
        self.session(&self.access(None), async |etcd| {
            let (_, revision) = etcd.list("nothing").await?;
            etcd.call(|mut client| async move { client.compact(revision, None).await }).await?;
            Ok(())
        })
    }

    pub fn kill(&mut self, member: usize) {
        self.members[member].daemon = None;
    }

    pub fn pause(&mut self, member: usize) -> Result<()> {
        self.daemon(member)?.process.signal(Signal::SIGSTOP)
    }

    pub fn resume(&mut self, member: usize) -> Result<()> {
        self.daemon(member)?.process.signal(Signal::SIGCONT)
    }

    /// Starts a killed member on its old data. It does not wait, since there may be no quorum.
    pub fn restart(&mut self, member: usize) -> Result<()> {
        self.kill(member);
        let mut etcd = self.namespace.command(&self.program);
        etcd.env("ETCD_LOGGER", "zap")
            .envs(self.members[member].settings.iter().cloned())
            .env("ETCD_DATA_DIR", self.files.path().join(member.to_string()))
            .stdout(Stdio::null());
        if self.members.len() == 1 {
            // A single member starts to serve after one election timeout, so that is made short.
            etcd.envs([("ETCD_HEARTBEAT_INTERVAL", "10"), ("ETCD_ELECTION_TIMEOUT", "100")]);
        }
        let log = self.files.path().join(format!("{member}.log"));
        self.members[member].daemon = Some(Daemon::spawn(&mut etcd, log)?);
        Ok(())
    }

    /// Starts every member that is not running, and returns once all serve.
    pub fn restart_all(&mut self) -> Result<()> {
        for member in 0..self.members.len() {
            if self.members[member].daemon.is_none() {
                self.restart(member)?;
            }
        }
        (0..self.members.len()).try_for_each(|member| self.daemon(member)?.await_log(READY))
    }

    /// Returns a member's process id, for reading its load from `/proc`.
    pub fn process_id(&self, member: usize) -> Option<u32> {
        self.members[member].daemon.as_ref().map(|daemon| daemon.process.id())
    }

    fn daemon(&mut self, member: usize) -> Result<&mut Daemon> {
        self.members[member].daemon.as_mut().context("that member has been killed")
    }
}
