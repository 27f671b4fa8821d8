//! Runs a whole fleet on one machine. etcd and the allocators are in one namespace, the *hub*, and
//! each host has a wire to it.
//!
//! A host's floods and its store's answers come down that one wire, through its limiter.

mod host;
mod traffic;

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::Result;
pub use host::Host;
use limiter_fleet::budget::{Survey, survey};
use tempfile::TempDir;
pub use traffic::{PORT, Reading, Traffic};

use super::{Daemon, Namespace, etcd::Cluster, output_of};

pub struct Fleet {
    // Fields drop in order: the processes go before their store and their files.
    pub hosts: Vec<Host>,
    pub allocators: Vec<Daemon>,
    pub store: Cluster,
    pub hub: Namespace,
    /// The `limiter` for commands, and for the hosts and allocators that start from now on.
    pub binary: PathBuf,
    address: Ipv4Addr,
    files: TempDir,
}

impl Fleet {
    /// Starts a store with this many `members`, and no host or allocator. `binary` is the `limiter`
    /// to run.
    pub fn start(binary: &Path, members: u16) -> Result<Self> {
        Self::at(&Namespace::new()?, Ipv4Addr::new(198, 19, 0, 1), binary, members)
    }

    /// Starts a second fleet in the same hub, to be a region of this one.
    pub fn beside(&self, members: u16) -> Result<Self> {
        Self::at(&self.hub, (self.address.to_bits() + 1).into(), &self.binary, members)
    }

    fn at(hub: &Namespace, address: Ipv4Addr, binary: &Path, members: u16) -> Result<Self> {
        hub.ip(&format!("address add {address}/32 dev lo"))?;
        Ok(Self {
            hosts: Vec::new(),
            allocators: Vec::new(),
            store: Cluster::start(hub, address, members)?,
            hub: hub.clone(),
            address,
            binary: binary.into(),
            files: TempDir::with_prefix("limiter-fleet-")?,
        })
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = self.hub.command(&self.binary);
        command.args(arguments.split_whitespace()).args(["--fleet", &self.store.urls()]);
        command.current_dir(self.files.path()).env_remove("RUST_BACKTRACE");
        command
    }

    /// Runs `limiter` with `arguments` and this fleet's `--fleet`, and returns its stdout.
    pub fn operate(&self, arguments: &str) -> Result<String> {
        output_of(&mut self.command(arguments))
    }

    pub fn push(&self, policy: &str, arguments: &str) -> Result<()> {
        fs::write(self.files.path().join("policy.toml"), policy)?;
        self.operate(&format!("fleet push policy.toml {arguments}")).map(drop)
    }

    /// Starts one more `limiter control`, whose name is its index in `allocators`.
    pub fn add_allocator(&mut self, arguments: &str) -> Result<()> {
        let name = self.allocators.len();
        let log = self.files.path().join(format!("allocator-{name}.log"));
        let mut control = self.command(&format!("control --name {name} {arguments}"));
        self.allocators.push(Daemon::spawn(&mut control, log)?);
        Ok(())
    }

    /// Starts hosts, `edge0` and up, and returns the new ones once they have fleet limits in force.
    pub fn add_hosts(&mut self, count: usize, arguments: &str) -> Result<&[Host]> {
        let first = self.hosts.len();
        for number in first..first + count {
            let run = format!("--name edge{number} --fleet {} {arguments}", self.store.urls());
            self.hosts.push(Host::start(&self.hub, &self.binary, run)?);
        }
        self.hosts[first..].iter_mut().try_for_each(Host::await_limits)?;
        Ok(&self.hosts[first..])
    }

    pub fn survey(&self) -> Result<Survey> {
        self.store.session(&self.store.access(None), async |etcd| survey(&etcd).await)
    }

    /// Returns the index in `allocators` of the one that leads.
    pub fn leader(&self) -> Option<usize> {
        self.survey().ok()?.allocator.filter(|leader| leader.is_alive)?.name.parse().ok()
    }
}
