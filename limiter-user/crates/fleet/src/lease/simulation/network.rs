//! Simulates the store, and a network that delays, loses, duplicates and reorders messages.

use super::*;

/// How long the store waits for a silent leader.
const ELECTION: u64 = 3 * SECOND;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Node {
    Store(usize),
    Controller(usize),
    Host(usize),
}

impl Node {
    pub(super) fn name(self) -> String {
        format!("{self:?}")
    }

    /// Returns the name that a site has as a member of the top site.
    pub(super) fn region(site: usize) -> String {
        format!("Region({site})")
    }
}

#[derive(Clone)]
pub(super) enum Message {
    Report {
        name: String,
        from: Node,
        report: Report,
    },
    Lease(Lease),
    /// One transaction, which may bring a region's new share.
    Commit {
        from: Node,
        epoch: u64,
        writes: Vec<Write>,
        granted: Option<Fallbacks>,
    },
    Committed {
        epoch: u64,
    },
    /// A daemon's request to its own event loop.
    Enforce {
        session: u32,
        held: HeldLease,
    },
}

pub(super) struct Network {
    pub seed: u64,
    pub rng: fastrand::Rng,
    /// True time, which no node can read.
    pub time: u64,
    /// The chance in a thousand of each fault, for each message.
    pub faults: u32,
    pub paused: BTreeMap<Node, u64>,
    pub cut_off: BTreeMap<Node, u64>,
    /// The regions that cannot reach the top.
    pub islands: Vec<usize>,
    queue: BTreeMap<(u64, u64), (Node, Message)>,
    posted: u64,
}

impl Network {
    pub(super) fn new(seed: u64) -> Self {
        let (rng, queue) = (fastrand::Rng::with_seed(seed), BTreeMap::new());
        let (paused, cut_off, islands) = Default::default();
        Self { seed, rng, time: 0, faults: 0, paused, cut_off, islands, queue, posted: 0 }
    }

    pub(super) fn heal(&mut self) {
        (self.faults, self.paused, self.cut_off) = Default::default();
    }

    pub(super) fn is_paused(&self, node: Node) -> bool {
        self.paused.get(&node).is_some_and(|&until| self.time < until)
    }

    pub(super) fn connects(&self, nodes: [Node; 2]) -> bool {
        !nodes.iter().any(|node| self.cut_off.get(node).is_some_and(|&until| self.time < until))
    }

    pub(super) fn fault(&mut self) -> bool {
        self.rng.u32(..1000) < self.faults
    }

    pub(super) fn delay(&mut self) -> u64 {
        let longest = if self.fault() { 15 * SECOND } else { 20 * MILLISECOND };
        self.rng.u64(..longest)
    }

    pub(super) fn send(&mut self, from: Node, to: Node, message: Message) {
        if !self.connects([from, to]) || self.fault() {
            return;
        }
        // An allocator never sends a transaction twice.
        if !matches!(message, Message::Commit { .. }) && self.fault() {
            self.send(from, to, message.clone());
        }
        let time = self.time + self.delay();
        self.post(time, to, message);
    }

    pub(super) fn post(&mut self, time: u64, to: Node, message: Message) {
        self.posted += 1;
        self.queue.insert((time, self.posted), (to, message));
    }

    /// Moves time on to the next delivery, or to `end`.
    pub(super) fn next(&mut self, end: u64) -> Option<(Node, Message)> {
        while let Some(first) = self.queue.first_entry().filter(|first| first.key().0 < end) {
            let ((time, _), (to, message)) = first.remove_entry();
            self.time = time;
            match self.paused.get(&to) {
                Some(&until) if time < until => self.post(until, to, message),
                _ => return Some((to, message)),
            }
        }
        self.time = end;
        None
    }
}

#[derive(Default)]
pub(super) struct Store {
    pub reports: BTreeMap<String, (Node, Report)>,
    pub leases: BTreeMap<String, Lease>,
    /// A region's share.
    pub granted: Fallbacks,
    pub writes: usize,
    pub leader: Option<Node>,
    epoch: u64,
    leader_until: u64,
}

impl Store {
    /// Makes `node` the leader and returns its epoch, unless another leader is alive.
    pub(super) fn campaign(&mut self, node: Node, time: u64) -> Option<u64> {
        (time >= self.leader_until).then(|| {
            (self.leader, self.epoch, self.leader_until) =
                (Some(node), self.epoch + 1, time + ELECTION);
            self.epoch
        })
    }

    pub(super) fn keep_alive(&mut self, epoch: u64, time: u64) {
        if epoch == self.epoch {
            self.leader_until = time + ELECTION;
        }
    }

    pub(super) fn take(&mut self, site: usize, message: Message, network: &mut Network) {
        let here = Node::Store(site);
        match message {
            Message::Report { ref name, from, ref report } => {
                self.writes += 1;
                self.reports.insert(name.clone(), (from, report.clone()));
                self.leader.into_iter().for_each(|to| network.send(here, to, message.clone()));
            }
            Message::Commit { from, epoch, writes, granted } => {
                if epoch != self.epoch {
                    return;
                }
                self.granted = granted.unwrap_or(std::mem::take(&mut self.granted));
                for (name, lease) in writes {
                    self.writes += 1;
                    let Some(lease) = lease else {
                        self.leases.remove(&name);
                        continue;
                    };
                    if let Some((to, _)) = self.reports.get(&name) {
                        network.send(here, *to, Message::Lease(lease.clone()));
                    }
                    self.leases.insert(name, lease);
                }
                let time = network.time + network.rng.u64(..20 * MILLISECOND);
                network.post(time, from, Message::Committed { epoch });
            }
            _ => unreachable!("not for a store"),
        }
    }
}
