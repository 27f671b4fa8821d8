//! Runs one host of a fleet, and restarts, upgrades or disconnects it.

use std::path::Path;

use anyhow::{Context, Result};
use limiter_engine::compile::TableSize;
use limiter_host::{kernel::Pins, report::HostLease};
use serde_json::Value;

use crate::{Daemon, Installation, Namespace, Wire, WireOptions, output_of};

pub struct Host {
    // Fields drop in order: the daemon goes before the places it writes to.
    pub daemon: Option<Daemon>,
    pub wire: Wire,
    limiter: Installation,
    /// The arguments to `run`, besides the interface.
    arguments: String,
}

impl Host {
    pub(super) fn start(hub: &Namespace, binary: &Path, arguments: String) -> Result<Self> {
        let wire = Wire::between(&Namespace::new()?, hub, WireOptions::default())?;
        let limiter = Installation::new(&wire.host.namespace, binary)?;
        let mut host = Self { daemon: None, wire, limiter, arguments };
        host.connect()?;
        host.restart()?;
        Ok(host)
    }

    pub fn pins(&self) -> Pins {
        Pins::at(self.limiter.pin_dir())
    }

    /// Runs `limiter` with `arguments` on this host, and returns its stdout.
    pub fn operate(&self, arguments: &str) -> Result<String> {
        output_of(&mut self.limiter.command(arguments))
    }

    /// Kills the daemon, if there is one, and starts another.
    pub fn restart(&mut self) -> Result<()> {
        self.daemon = None;
        let (interface, size) = (&self.wire.host.name, TableSize::RANGE.into_inner().0);
        let run = format!("run --interface {interface} --table-size {size} {}", self.arguments);
        self.daemon =
            Some(Daemon::spawn(&mut self.limiter.command(&run), self.limiter.file("log"))?);
        Ok(())
    }

    /// Discards all kernel state, and starts again from the state directory.
    pub fn reboot(&mut self) -> Result<()> {
        self.daemon = None;
        self.operate("detach")?;
        self.restart()?;
        self.await_limits()
    }

    /// Replaces the daemon with one of another `binary`, which adopts the pins and the state.
    pub fn upgrade(&mut self, binary: &Path) -> Result<()> {
        self.limiter.binary = binary.into();
        self.restart()?;
        self.await_limits()
    }

    /// Waits until the daemon enforces a policy that has a fleet limit.
    pub(super) fn await_limits(&mut self) -> Result<()> {
        let mut daemon = self.daemon.take().context("the daemon has been killed")?;
        daemon.await_log("enforcing")?;
        daemon.wait_until("it has a fleet limit", |_| self.lease().is_ok())?;
        self.daemon = Some(daemon);
        Ok(())
    }

    /// Returns the first fleet limit's lease. It asks the host's own binary, since the pins'
    /// layout differs between releases.
    pub fn lease(&self) -> Result<HostLease> {
        let mut status: Value = serde_json::from_str(&self.operate("status --json")?)?;
        let lease = status.pointer_mut("/leases/0").context("the host has no fleet limit")?;
        Ok(serde_json::from_value(lease.take())?)
    }

    /// Removes the host's route to the store. Floods still reach it.
    pub fn cut_off(&self) -> Result<()> {
        self.wire.host.namespace.ip("route delete default").map(drop)
    }

    pub fn connect(&self) -> Result<()> {
        let Wire { host, peer } = &self.wire;
        host.namespace.ip(&format!("route add default via {}", peer.ipv4)).map(drop)
    }
}
