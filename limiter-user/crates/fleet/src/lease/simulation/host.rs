//! Simulates a host: a daemon that can die, a kernel that outlives it, and a disk that outlives
//! both.

use super::*;

pub(super) struct Host {
    pub demand: u64,
    pub disk_full: bool,
    /// Whether the host keeps renewing its lease and never acknowledges a cut.
    pub ignores_cuts: bool,
    node: Node,
    store: Node,
    clock: Clock,
    /// The fallback in its policy.
    own: Share,
    kernel: LeaseTerms,
    disk: Fallbacks,
    session: u32,
    holder: Holder,
    /// When the host's event loop will have finished the work that it was given.
    busy_until: u64,
    next_report: u64,
}

const CLOSED: LeaseTerms =
    LeaseTerms { share: Share::NONE, asked: 0, expiry: 0, fallback: Some(Share::NONE) };

impl Host {
    pub(super) fn new(index: usize, site: usize, own: Share, network: &mut Network) -> Self {
        let session = network.rng.u32(..);
        Self {
            demand: 0,
            disk_full: false,
            ignores_cuts: false,
            node: Node::Host(index),
            store: Node::Store(site),
            clock: Clock::new(&mut network.rng),
            own,
            kernel: CLOSED,
            disk: Fallbacks::new(),
            session,
            holder: Holder::new(session),
            busy_until: 0,
            next_report: network.time + network.rng.u64(..SECOND),
        }
    }

    pub(super) fn in_force(&self, time: u64) -> Share {
        let LeaseTerms { share, expiry, fallback, .. } = self.kernel;
        if self.clock.read(time) < expiry { share } else { fallback.unwrap() }
    }

    pub(super) fn restart(&mut self, network: &mut Network) {
        self.session = network.rng.u32(..);
        self.holder = Holder::new(self.session);
        self.enforce(&HeldLease::remembered(&self.disk));
    }

    pub(super) fn reboot(&mut self, network: &mut Network) {
        (self.clock, self.kernel) = (Clock::new(&mut network.rng), CLOSED);
        self.restart(network);
    }

    /// Ignores a lease without a grant. A real host would then take its fallback after a while,
    /// which is outside the bound.
    fn enforce(&mut self, held: &HeldLease) {
        if held.grants.contains_key(&dns()) {
            self.kernel = held.terms(&dns(), Some(self.own), self.kernel);
        }
    }

    pub(super) fn tick(&mut self, network: &mut Network) {
        if network.time >= self.next_report && !network.is_paused(self.node) {
            self.next_report = network.time + SECOND / 4;
            self.report(network);
        }
    }

    fn report(&mut self, network: &mut Network) {
        let (now, demand) = (self.clock.read(network.time), [(dns(), self.demand)].into());
        let Some(mut report) = self.holder.report(now, &demand, &self.disk) else { return };
        if self.ignores_cuts {
            report.enforced = Serial::default();
        }
        let message = Message::Report { name: self.node.name(), from: self.node, report };
        network.send(self.node, self.store, message);
    }

    /// Handles a message. Returns true if it changed the terms in the kernel.
    pub(super) fn take(&mut self, message: Message, network: &mut Network) -> bool {
        match message {
            Message::Lease(lease) => {
                if let Some(held) = self.holder.accept(&lease) {
                    self.busy_until = self.busy_until.max(network.time + network.delay() / 4);
                    let job = Message::Enforce { session: self.session, held };
                    network.post(self.busy_until, self.node, job);
                }
                false
            }
            Message::Enforce { session, held } if session == self.session => {
                self.enforce(&held);
                if !self.disk_full {
                    self.disk = held.fallbacks();
                }
                self.holder.enforced(held);
                self.report(network);
                true
            }
            _ => false,
        }
    }
}
