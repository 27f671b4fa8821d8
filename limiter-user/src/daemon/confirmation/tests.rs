//! Drives the state machine in virtual time, on a host with a simulated disk and kernel.

use std::collections::HashSet;

use limiter_policy::SECOND;

use super::*;

/// Plays the daemon's part. Only what the state machine reports as dirty reaches the disk.
struct Host {
    machine: Confirmation,
    now: u64,
    disk: (History, Unconfirmed),
    /// The policy that is attached.
    running: Option<Bundle>,
}

fn policy(text: &str, list: &str) -> Bundle {
    Bundle { text: text.into(), lists: [("list".into(), list.into())].into(), ..Bundle::default() }
}

fn within(seconds: u64) -> Reload {
    Reload { confirm_within: Some(Duration::from_secs(seconds)), ..Reload::default() }
}

impl Host {
    fn new() -> Self {
        let machine = Confirmation::new(History::default(), Unconfirmed::default(), false, None);
        Self { machine, now: 0, disk: Default::default(), running: None }
    }

    fn enforcing(bundle: &Bundle) -> Self {
        let mut host = Self::new();
        assert!(host.load(bundle, &Reload::default()));
        host
    }

    /// Returns false if the policy is refused.
    fn load(&mut self, bundle: &Bundle, reload: &Reload) -> bool {
        let digests = Digests::of(bundle);
        if self.machine.refuses(digests, reload) {
            return false;
        }
        let deadline = self.machine.deadline_for(digests, reload, self.now);
        let dirty = self.machine.loaded(bundle.clone(), digests, deadline, false);
        self.save(dirty);
        self.running = Some(bundle.clone());
        true
    }

    fn confirm(&mut self) {
        let dirty = self.machine.confirm();
        self.save(dirty);
    }

    fn save(&mut self, dirty: Dirty) {
        if dirty.history {
            self.disk.0 = self.machine.history().clone();
        }
        if dirty.unconfirmed {
            self.disk.1 = self.machine.unconfirmed().clone();
        }
    }

    fn advance(&mut self, nanoseconds: u64) {
        self.now += nanoseconds;
        match self.machine.poll(self.now) {
            None => {}
            Some(Expired::Detach) => self.reboot(false),
            Some(Expired::RollBack(bundle)) => {
                let previous = Reload { previous: true, ..Reload::default() };
                assert!(self.load(&bundle.clone(), &previous));
            }
        }
    }

    /// Starts a new daemon, which adopts the policy in the kernel.
    fn restart(&mut self) {
        let (history, unconfirmed) = self.disk.clone();
        self.machine = Confirmation::new(history, unconfirmed, false, self.machine.active);
    }

    fn reboot(&mut self, shadow: bool) {
        let (history, unconfirmed) = self.disk.clone();
        self.machine = Confirmation::new(history, unconfirmed, shadow, None);
        self.running = None;
    }
}

#[test]
fn a_policy_is_rolled_back_exactly_at_its_deadline_and_then_refused() {
    let (good, bad) = (policy("good", ""), policy("bad", ""));
    let mut host = Host::enforcing(&good);
    host.load(&bad, &within(60));
    host.advance(60 * SECOND - 1);
    assert_eq!(host.running.as_ref(), Some(&bad));
    host.advance(1);
    assert_eq!((host.running.as_ref(), host.machine.time_left(host.now)), (Some(&good), None));

    assert!(!host.load(&bad, &Reload::default()));
    assert!(host.load(&bad, &Reload { force: true, ..Reload::default() }));
    assert!(host.load(&bad, &Reload::default()));
}

#[test]
fn a_confirmed_policy_is_the_next_rollback_target() {
    let second = policy("second", "");
    let mut host = Host::enforcing(&policy("first", ""));
    host.load(&second, &within(60));
    host.confirm();
    host.advance(3600 * SECOND);
    host.load(&policy("third", ""), &within(1));
    host.load(&policy("fourth", ""), &within(1));
    assert_eq!(host.machine.poll(host.now + SECOND), Some(Expired::RollBack(&second)));
}

#[test]
fn neither_a_restart_nor_a_refreshed_list_moves_the_deadline() {
    let mut host = Host::enforcing(&policy("good", ""));
    host.load(&policy("bad", "monday"), &within(60));
    host.advance(20 * SECOND);
    assert!(host.load(&policy("bad", "tuesday"), &Reload::default()));
    host.advance(20 * SECOND);
    host.restart();
    assert!(host.load(&policy("bad", "wednesday"), &Reload::default()));
    assert_eq!(host.machine.time_left(host.now), Some(Duration::from_secs(20)));
}

#[test]
fn an_unconfirmed_first_policy_is_detached_whatever_ran_before_the_reboot() {
    let mut host = Host::enforcing(&policy("old", ""));
    host.reboot(false);
    host.load(&policy("new", ""), &within(60));
    assert_eq!(host.machine.poll(60 * SECOND), Some(Expired::Detach));
}

#[test]
fn a_broken_file_never_brings_back_an_older_policy_or_an_unconfirmed_one() {
    let (older, newer) = (policy("older", ""), policy("newer", ""));
    let mut host = Host::enforcing(&older);
    // The disk misses the newer policy, as it does after `limiter confirm` with no daemon.
    let _ = host.machine.loaded(newer.clone(), Digests::of(&newer), None, false);
    host.restart();
    assert_eq!(host.machine.instead_of_broken(), None);

    host.reboot(false);
    assert_eq!(host.machine.instead_of_broken(), Some(&older));
    host.load(&older, &within(60));
    host.advance(60 * SECOND);
    assert_eq!(host.machine.instead_of_broken(), None);
}

#[test]
fn a_policy_that_the_released_daemon_left_in_shadow_does_not_replace_a_broken_one() {
    let mut host = Host::enforcing(&policy("watched", ""));
    host.machine.active.as_mut().unwrap().shadow = true;
    host.restart();
    assert_eq!(host.machine.instead_of_broken(), None);
}

#[test]
fn a_policy_that_ran_only_in_shadow_does_not_replace_a_broken_one() {
    let (enforced, watched) = (policy("enforced", ""), policy("watched", ""));
    let mut host = Host::enforcing(&enforced);
    for bundle in [&enforced, &watched, &watched] {
        host.reboot(true);
        host.load(bundle, &Reload::default());
    }
    assert_eq!(host.machine.instead_of_broken(), Some(&watched));
    host.reboot(false);
    assert_eq!(host.machine.instead_of_broken(), Some(&enforced));
    host.load(&watched, &Reload::default());
    host.reboot(false);
    assert_eq!(host.machine.instead_of_broken(), Some(&watched));
}

#[test]
fn a_harmful_policy_is_never_recorded_as_confirmed() {
    let (mut host, bundle) = (Host::new(), policy("deny all", ""));
    host.reboot(true);
    let digests = Digests::of(&bundle);
    assert_eq!(host.machine.loaded(bundle, digests, None, true), Dirty::default());
    assert!(!host.machine.is_last_confirmed(digests));
}

/// Random loads, confirmations, restarts and reboots, against a plain model of the rules.
#[test]
fn no_sequence_of_events_makes_an_unconfirmed_policy_permanent() {
    for seed in 0..500 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut confirmed = policy("0", "");
        let mut host = Host::enforcing(&confirmed);
        let (mut tried, mut deadline) = (HashSet::new(), None);
        for _ in 0..100 {
            let candidate = policy(&random.u8(..5).to_string(), "");
            let running = host.running.clone().unwrap();
            match random.u8(..6) {
                0 => {
                    let seconds = random.u64(1..100);
                    assert!(host.load(&candidate, &within(seconds)));
                    deadline = Some(host.now + seconds * SECOND);
                    tried.extend((candidate != confirmed).then_some(candidate.text));
                }
                1 => {
                    let reread = deadline.is_some() && candidate == running;
                    let allowed = reread || !tried.contains(&candidate.text);
                    assert_eq!(host.load(&candidate, &Reload::default()), allowed, "seed {seed}");
                    if allowed && !reread {
                        (confirmed, deadline) = (candidate, None);
                    }
                }
                2 => {
                    host.confirm();
                    tried.remove(&running.text);
                    (confirmed, deadline) = (running, None);
                }
                3 => {
                    host.restart();
                    assert!(host.load(&running, &Reload::default()), "seed {seed}");
                }
                4 => {
                    host.reboot(false);
                    if !host.load(&running, &Reload::default()) {
                        let instead = host.machine.instead_of_refused().unwrap().clone();
                        assert!(host.load(&instead, &Reload::default()), "seed {seed}");
                    }
                    deadline = None;
                }
                _ => {
                    host.advance(random.u64(..60 * SECOND));
                    deadline = deadline.filter(|&deadline| host.now < deadline);
                }
            }
            let left = deadline.map(|deadline| Duration::from_nanos(deadline - host.now));
            assert_eq!(host.machine.time_left(host.now), left, "seed {seed}");
            assert!(left.is_some() || host.running.as_ref() == Some(&confirmed), "seed {seed}");
        }
    }
}
