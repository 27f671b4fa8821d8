//! A host: a daemon that can die, a kernel that outlives it, and a disk that outlives both.

use super::*;

pub struct Host {
    pub demand: u64,
    pub disk_full: bool,
    /// Whether it asks on and on, and never admits to a cut.
    pub stubborn: bool,
    node: Node,
    store: Node,
    clock: Clock,
    /// The fallback in its policy.
    own: Share,
    kernel: Terms,
    disk: Fallbacks,
    session: u32,
    holder: Holder,
    /// When its keeper will have done all that it was given.
    busy_until: u64,
    next_look: u64,
}

const CLOSED: Terms =
    Terms { share: Share::NONE, asked: 0, expiry: 0, fallback: Some(Share::NONE) };

impl Host {
    pub fn new(index: usize, site: usize, own: Share, network: &mut Network) -> Self {
        let session = network.rng.u32(..);
        Self {
            demand: 0,
            disk_full: false,
            stubborn: false,
            node: Node::Host(index),
            store: Node::Store(site),
            clock: Clock::new(&mut network.rng),
            own,
            kernel: CLOSED,
            disk: Fallbacks::new(),
            session,
            holder: Holder::new(session),
            busy_until: 0,
            next_look: network.time + network.rng.u64(..SECOND),
        }
    }

    pub fn in_force(&self, time: u64) -> Share {
        let Terms { share, expiry, fallback, .. } = self.kernel;
        if self.clock.read(time) < expiry { share } else { fallback.unwrap() }
    }

    pub fn restart(&mut self, network: &mut Network) {
        self.session = network.rng.u32(..);
        self.holder = Holder::new(self.session);
        self.enforce(&Tenure::remembered(&self.disk));
    }

    pub fn reboot(&mut self, network: &mut Network) {
        (self.clock, self.kernel) = (Clock::new(&mut network.rng), CLOSED);
        self.restart(network);
    }

    /// With no grant a real host opens to its fallback after a while, outside the bound.
    fn enforce(&mut self, tenure: &Tenure) {
        if tenure.grants.contains_key(&dns()) {
            self.kernel = tenure.terms(&dns(), Some(self.own), self.kernel);
        }
    }

    pub fn tick(&mut self, network: &mut Network) {
        if network.time >= self.next_look && !network.is_paused(self.node) {
            self.next_look = network.time + SECOND / 4;
            self.report(network);
        }
    }

    fn report(&mut self, network: &mut Network) {
        let (now, demand) = (self.clock.read(network.time), [(dns(), self.demand)].into());
        let Some(mut report) = self.holder.report(now, &demand, &self.disk) else { return };
        if self.stubborn {
            report.enforced = Serial::default();
        }
        let message = Message::Report { name: self.node.name(), from: self.node, report };
        network.send(self.node, self.store, message);
    }

    /// Whether the kernel was written to.
    pub fn take(&mut self, message: Message, network: &mut Network) -> bool {
        match message {
            Message::Lease(lease) => {
                if let Some(tenure) = self.holder.accept(&lease) {
                    self.busy_until = self.busy_until.max(network.time + network.delay() / 4);
                    let job = Message::Enforce { session: self.session, tenure };
                    network.post(self.busy_until, self.node, job);
                }
                false
            }
            Message::Enforce { session, tenure } if session == self.session => {
                self.enforce(&tenure);
                if !self.disk_full {
                    self.disk = tenure.fallbacks();
                }
                self.holder.enforced(tenure);
                self.report(network);
                true
            }
            _ => false,
        }
    }
}
