//! Simulates one `limiter control`. It is never told that it has been deposed, so only fencing
//! stops it.

use super::*;

/// How long it waits for its transactions.
const COMMIT_TIMEOUT: u64 = 3 * SECOND;

pub(super) struct Controller {
    node: Node,
    site: usize,
    clock: Clock,
    term: Option<LeaderTerm>,
}

struct LeaderTerm {
    epoch: u64,
    allocator: Allocator,
    /// How many transactions are under way. `since` is when the last one was sent.
    pending: usize,
    since: u64,
    upstream: Holder,
    granted: Fallbacks,
    offered: Option<HeldLease>,
    /// The region's lease that is being committed.
    storing: Option<HeldLease>,
}

impl Controller {
    pub(super) fn new(index: usize, site: usize, clock: Clock) -> Self {
        Self { node: Node::Controller(index), site, clock, term: None }
    }

    pub(super) fn crash(&mut self) {
        self.term = None;
    }

    pub(super) fn take(&mut self, message: Message, network: &mut Network) {
        let Some(term) = &mut self.term else { return };
        match message {
            Message::Report { name, report, .. } => {
                term.allocator.receive(&name, report, self.clock.read(network.time));
            }
            Message::Committed { epoch } if epoch == term.epoch => term.pending -= 1,
            Message::Lease(lease) => {
                term.offered = term.upstream.accept(&lease).or(term.offered.take());
            }
            _ => {}
        }
    }

    pub(super) fn tick(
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
        let Some(term) = &mut self.term else {
            if connected {
                self.campaign(&mut stores[site], network);
            }
            return;
        };
        if connected {
            stores[site].keep_alive(term.epoch, network.time);
        }
        if term.pending > 0 {
            if now > term.since + COMMIT_TIMEOUT {
                self.crash();
            }
            return;
        }

        if let Some(held) = term.storing.take() {
            term.granted = held.fallbacks();
            term.upstream.enforced(held);
        }
        if site > 0 && !network.islands.contains(&site) {
            let (demand, held) = (term.allocator.demand(budgets, now), term.allocator.held());
            if let Some(report) = term.upstream.report(now, &demand, &held) {
                let message = Message::Report { name: Node::region(site), from: node, report };
                network.send(node, Node::Store(0), message);
            }
        }

        let mut commit = |writes, granted| {
            (term.pending, term.since) = (term.pending + 1, now);
            network.send(
                node,
                here,
                Message::Commit { from: node, epoch: term.epoch, writes, granted },
            );
        };
        if let Some(held) = term.offered.take() {
            commit(Vec::new(), Some(held.fallbacks()));
            term.storing = Some(held);
            return;
        }
        let budgets = if site > 0 { &regional(budgets, &term.granted) } else { budgets };
        // The writes go in several transactions, of which any may be lost.
        let (writes, _) = term.allocator.round(budgets, config, now);
        writes.chunks(writes.len() / 4 + 1).for_each(|writes| commit(writes.into(), None));
        if writes.is_empty() && stores[site].leader != Some(node) && network.rng.u8(..100) == 0 {
            self.crash();
        }
    }

    fn campaign(&mut self, store: &mut Store, network: &mut Network) {
        let Some(epoch) = store.campaign(self.node, network.time) else { return };
        let now = self.clock.read(network.time);
        let mut allocator = Allocator::new(epoch, LEASE_DURATION, store.leases.clone(), now);
        for (name, (_, report)) in &store.reports {
            allocator.receive(name, report.clone(), now);
        }
        self.term = Some(LeaderTerm {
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
