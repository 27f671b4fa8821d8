//! Simulates a fleet with the real allocator and holders, under seeded network and clock faults.

mod controller;
mod host;
mod network;
mod scenes;

use std::{collections::BTreeMap, time::Duration};

use controller::Controller;
use host::Host;
use limiter_policy::Unit;
use network::{Message, Network, Node, Store};

use super::*;

const LEASE_DURATION: Duration = Duration::from_secs(10);
const TICK: u64 = 50 * MILLISECOND;
/// One packet a second.
const PPS: u64 = 1_000_000;
const WHOLE: Share = Share { rate: 100_000 * PPS, burst: 100_000 };

fn dns() -> BudgetId {
    BudgetId::new("dns", Unit::Packets)
}

/// A monotonic clock that starts anywhere and is up to 1% fast or slow.
#[derive(Clone, Copy)]
struct Clock {
    start: u64,
    thousandths: u64,
}

impl Clock {
    fn new(rng: &mut fastrand::Rng) -> Self {
        Self { start: rng.u64(..1 << 50), thousandths: [990, 1000, 1010][rng.usize(..3)] }
    }

    fn read(self, time: u64) -> u64 {
        self.start + time / 1000 * self.thousandths
    }
}

/// The simulated fleet. Site 0 is the top, and each other site is a region under it with a store of
/// its own.
struct World {
    network: Network,
    stores: Vec<Store>,
    controllers: Vec<Controller>,
    hosts: Vec<Host>,
    budgets: Budgets,
    config: Config,
    /// The most that all hosts together may have in force.
    bound: Share,
}

impl World {
    fn new(seed: u64, regions: usize, fallback: u64) -> Self {
        let mut network = Network::new(seed);
        let controllers = (0..2 * (regions + 1))
            .map(|index| Controller::new(index, index / 2, Clock::new(&mut network.rng)))
            .collect();
        let fallback = Share { rate: fallback * PPS, burst: fallback };
        let region =
            |site| (Node::region(site), MemberConfig { region: true, ..MemberConfig::default() });
        Self {
            network,
            stores: (0..=regions).map(|_| Store::default()).collect(),
            controllers,
            hosts: Vec::new(),
            budgets: [(dns(), Budget { whole: WHOLE, fallback, packet: 1, policy: 1 })].into(),
            config: Config { members: (1..=regions).map(region).collect(), ..Config::default() },
            bound: WHOLE,
        }
    }

    /// Starts a host at `site` for each demand, in packets a second.
    fn join(&mut self, site: usize, demands: impl IntoIterator<Item = u64>) {
        for demand in demands {
            let own = self.budgets[&dns()].fallback;
            let mut host = Host::new(self.hosts.len(), site, own, &mut self.network);
            host.demand = demand * PPS;
            self.hosts.push(host);
        }
    }

    fn in_force(&self) -> impl Iterator<Item = Share> {
        self.hosts.iter().map(|host| host.in_force(self.network.time))
    }

    /// Returns each host's rate, in packets a second.
    fn rates(&self) -> Vec<u64> {
        self.in_force().map(|share| share.rate / PPS).collect()
    }

    /// Returns the percentage of the budget that carries packets.
    fn used(&self) -> u64 {
        let each = self.hosts.iter().zip(self.in_force());
        each.map(|(host, share)| host.demand.min(share.rate)).sum::<u64>() / (WHOLE.rate / 100)
    }

    /// Asserts the fleet bound.
    fn check(&self) {
        let (sum, Network { seed, time, .. }) = (self.in_force().sum(), &self.network);
        assert!(self.bound.covers(sum), "seed {seed}: {sum:?} is in force at {time} ns");
    }

    fn run(&mut self, seconds: u64) {
        (0..seconds * SECOND / TICK).for_each(|_| self.tick());
    }

    fn tick(&mut self) {
        let end = self.network.time + TICK;
        while let Some((node, message)) = self.network.next(end) {
            match node {
                Node::Store(site) => self.stores[site].take(site, message, &mut self.network),
                Node::Controller(index) => self.controllers[index].take(message, &mut self.network),
                Node::Host(index) => {
                    // Only this message can add to what is in force.
                    if self.hosts[index].take(message, &mut self.network) {
                        self.check();
                    }
                }
            }
        }
        for controller in &mut self.controllers {
            controller.tick(&mut self.stores, &self.budgets, &self.config, &mut self.network);
        }
        self.hosts.iter_mut().for_each(|host| host.tick(&mut self.network));
        self.check();
    }

    /// Injects one random fault, which lasts for up to three lease durations.
    fn inject_fault(&mut self) {
        let Network { rng, time, paused, cut_off, .. } = &mut self.network;
        let (host, controller) =
            (rng.usize(..self.hosts.len()), rng.usize(..self.controllers.len()));
        let site = rng.usize(..self.stores.len());
        let until = *time + (rng.u64(..30 * SECOND) >> rng.u32(..4));
        match rng.u8(..20) {
            0 => drop(paused.insert(Node::Host(host), until)),
            1 => drop(cut_off.insert(Node::Host(host), until)),
            2 => drop(paused.insert(Node::Controller(controller), until)),
            3 => drop(cut_off.insert(Node::Controller(controller), until)),
            4 if rng.bool() => drop(cut_off.insert(Node::Store(site), until)),
            4 => self.controllers[controller].crash(),
            5 => self.hosts[host].restart(&mut self.network),
            6 => self.hosts[host].reboot(&mut self.network),
            7 => self.hosts[host].disk_full ^= true,
            8 => self.hosts[host].demand = u64::MAX,
            9 => {
                let settings = self.config.members.entry(Node::Host(host).name()).or_default();
                settings.weight = rng.u16(1..10).try_into().unwrap();
                settings.minimums = [("dns".into(), Portion::Percent(rng.u8(..60)))].into();
            }
            10..15 => self.hosts[host].demand = 0,
            _ => self.hosts[host].demand = rng.u64(..2 * WHOLE.rate) >> rng.u32(..8),
        }
    }

    fn heal(&mut self) {
        self.network.heal();
        self.config.members.values_mut().for_each(|settings| settings.minimums.clear());
        self.hosts.iter_mut().for_each(|host| host.disk_full = false);
    }
}
