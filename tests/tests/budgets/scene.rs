//! Runs a flooded fleet, and on drop checks the fleet bound for every span of its life.

use std::{
    slice, thread,
    time::{Duration, Instant},
};

use limiter_host::report::LeaseState;
use limiter_lab::fleet::{Fleet, Host, Traffic};
use limiter_tests::daemon::{PATIENCE, binary, wait_for, wait_until};

pub const RATE: u32 = 1200;
pub const BURST: u32 = 360;
pub const FALLBACK: u32 = 60;
/// This rate is more than any one host can be granted.
pub const FLOOD: u32 = 1500;
pub const SHORT_LEASE: &str = "--lease 3s";

pub fn policy(fallback: &str) -> String {
    format!(
        "[[limit]]\nname = 'dns'\nprotocol = 'udp'\nport = 53\nper = 'total'\n\
         rate = '{RATE}/s'\nburst = {BURST}\nscope = 'fleet'\nfallback = '{fallback}'\n"
    )
}

pub struct Scene {
    pub traffic: Traffic,
    pub fleet: Fleet,
    /// Whether to check the bound. A test clears this if it gives the bound up on purpose.
    pub bounded: bool,
}

impl Scene {
    /// Starts a store with `policy` published, and no allocator or host.
    pub fn bare(members: u16, policy: &str) -> Self {
        let fleet = Fleet::start(&binary(), members).unwrap();
        fleet.push(policy, "").unwrap();
        Self { traffic: Traffic::start(), fleet, bounded: true }
    }

    /// Returns once the hosts share the budget evenly.
    pub fn new(members: u16, allocators: usize, hosts: usize) -> Self {
        let mut scene = Self::bare(members, &policy(&format!("{FALLBACK}/s")));
        (0..allocators).for_each(|_| scene.fleet.add_allocator(SHORT_LEASE).unwrap());
        scene.grow(hosts);
        scene.await_rates(&vec![RATE / hosts as u32; hosts]);
        scene
    }

    pub fn grow(&mut self, hosts: usize) {
        flood_once_leased(&self.traffic, self.fleet.add_hosts(hosts, "").unwrap());
    }

    /// Waits until the hosts' own stacks take in about so many packets a second.
    #[track_caller]
    pub fn await_rates(&self, expected: &[u32]) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let rates = self.traffic.watch(Duration::from_millis(400)).unwrap();
            let near = |(rate, &expected): (&f64, &u32)| {
                (rate - f64::from(expected)).abs() <= f64::from(expected) / 10.0
            };
            if rates.iter().zip(expected).all(near) {
                return;
            }
            assert!(Instant::now() < deadline, "{rates:.0?} did not become {expected:?}");
        }
    }

    /// Floods one host alone and waits for the credit to follow, which shows that all parts still
    /// work.
    #[track_caller]
    pub fn move_flood_to(&self, host: usize) {
        let mut rates = vec![0; self.fleet.hosts.len()];
        rates[host] = FLOOD;
        self.traffic.offer(&rates);
        rates[host] = RATE - FALLBACK * (rates.len() as u32 - 1);
        self.await_rates(&rates);
    }

    #[track_caller]
    pub fn await_leader(&self, other_than: Option<usize>) -> usize {
        wait_for("an allocator leads", || self.fleet.leader().filter(|&it| Some(it) != other_than))
    }

    #[track_caller]
    pub fn operate(&self, arguments: &str) -> String {
        self.fleet.operate(arguments).unwrap()
    }

    #[track_caller]
    pub fn refusal(&self, arguments: &str) -> String {
        self.fleet.operate(arguments).unwrap_err().to_string()
    }
}

impl Drop for Scene {
    fn drop(&mut self) {
        if thread::panicking() {
            let daemons = self.fleet.hosts.iter().filter_map(|host| host.daemon.as_ref());
            daemons.chain(&self.fleet.allocators).for_each(|it| eprintln!("{}", it.log()));
        } else if self.bounded {
            let fullest = self.traffic.check_bound(RATE, BURST).unwrap();
            assert!(fullest > 0.1, "too little got through to test the bound");
        }
    }
}

/// Floods each host once it has a lease. A host whose first lease is seconds late takes its
/// fallback without being enrolled, which is outside the bound.
#[track_caller]
pub fn flood_once_leased(traffic: &Traffic, hosts: &[Host]) {
    for host in hosts {
        await_state(host, LeaseState::Leased);
        traffic.add(slice::from_ref(host), FLOOD).unwrap();
    }
}

#[track_caller]
pub fn await_state(host: &Host, state: LeaseState) {
    wait_until(&format!("the host is {state:?}"), || host.lease().unwrap().state == state);
}
