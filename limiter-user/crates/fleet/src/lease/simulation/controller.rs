//! One `limiter control`. It is never told that it has been deposed: only the fence stops it.

use super::*;

/// How long it waits for its transactions.
const PATIENCE: u64 = 3 * SECOND;

pub struct Controller {
    node: Node,
    site: usize,
    clock: Clock,
    reign: Option<Reign>,
}

struct Reign {
    epoch: u64,
    allocator: Allocator,
    /// Transactions under way, and since when.
    pending: usize,
    since: u64,
    upstream: Holder,
    granted: Fallbacks,
    offered: Option<Tenure>,
    /// The tenure that is being committed.
    storing: Option<Tenure>,
}

impl Controller {
    pub fn new(index: usize, site: usize, clock: Clock) -> Self {
        Self { node: Node::Controller(index), site, clock, reign: None }
    }

    pub fn crash(&mut self) {
        self.reign = None;
    }

    pub fn take(&mut self, message: Message, network: &mut Network) {
        let Some(reign) = &mut self.reign else { return };
        match message {
            Message::Report { name, report, .. } => {
                reign.allocator.hear(&name, report, self.clock.read(network.time));
            }
            Message::Committed { epoch } if epoch == reign.epoch => reign.pending -= 1,
            Message::Lease(lease) => {
                reign.offered = reign.upstream.accept(&lease).or(reign.offered.take());
            }
            _ => {}
        }
    }

    pub fn tick(
        &mut self,
        stores: &mut [Store],
        budgets: &Budgets,
        config: &Config,
        network: &mut Network,
    ) {
        let (node, site, here) = (self.node, self.site, Node::Store(self.site));
        if network.is_paused(node) {
            return;
        }
        let (now, connected) = (self.clock.read(network.time), network.connects([node, here]));
        let Some(reign) = &mut self.reign else {
            if connected {
                self.campaign(&mut stores[site], network);
            }
            return;
        };
        if connected {
            stores[site].keep_alive(reign.epoch, network.time);
        }
        if reign.pending > 0 {
            if now > reign.since + PATIENCE {
                self.crash();
            }
            return;
        }

        if let Some(tenure) = reign.storing.take() {
            reign.granted = tenure.fallbacks();
            reign.upstream.enforced(tenure);
        }
        if site > 0 && !network.islands.contains(&site) {
            let (demand, held) = (reign.allocator.demand(budgets, now), reign.allocator.held());
            if let Some(report) = reign.upstream.report(now, &demand, &held) {
                let message = Message::Report { name: Node::region(site), from: node, report };
                network.send(node, Node::Store(0), message);
            }
        }

        let mut commit = |writes, granted| {
            (reign.pending, reign.since) = (reign.pending + 1, now);
            network.send(
                node,
                here,
                Message::Commit { from: node, epoch: reign.epoch, writes, granted },
            );
        };
        if let Some(tenure) = reign.offered.take() {
            commit(Vec::new(), Some(tenure.fallbacks()));
            reign.storing = Some(tenure);
            return;
        }
        let budgets = if site > 0 { &regional(budgets, &reign.granted) } else { budgets };
        // In many small transactions, of which any may be lost.
        let (writes, _) = reign.allocator.round(budgets, config, now);
        writes.chunks(writes.len() / 4 + 1).for_each(|writes| commit(writes.into(), None));
        if writes.is_empty() && stores[site].leader != Some(node) && network.rng.u8(..100) == 0 {
            self.crash();
        }
    }

    fn campaign(&mut self, store: &mut Store, network: &mut Network) {
        let Some(epoch) = store.campaign(self.node, network.time) else { return };
        let now = self.clock.read(network.time);
        let mut allocator = Allocator::new(epoch, TERM, store.leases.clone(), now);
        for (name, (_, report)) in &store.reports {
            allocator.hear(name, report.clone(), now);
        }
        self.reign = Some(Reign {
            epoch,
            allocator,
            pending: 0,
            since: now,
            upstream: Holder::new(network.rng.u32(..)),
            granted: store.granted.clone(),
            offered: None,
            storing: None,
        });
    }
}
