//! Finds the clients that ignore their 429s, and queues them until the daemon bans them.

use std::{
    collections::BTreeMap,
    hash::{BuildHasher, Hash},
    mem,
    sync::Arc,
};

use foldhash::{HashMap, fast::RandomState};
use limiter_policy::{Prefix, SECOND, request::RequestRule};

/// The number of clients whose strikes are always remembered, and the length of the ban queue.
const MAX_CLIENTS: usize = 200_000;
/// Requests that were already in flight when the first refusal was sent do not count as strikes.
const GRACE_NS: u64 = SECOND;

/// A series of refusals, each of which came before the previous one's `Retry-After` was over.
struct Streak {
    began: u64,
    retry_at: u64,
    strikes: u32,
}

/// Each client's current streak, by a hash of the client.
///
/// When `recent` is full it replaces `older`, so a client is forgotten only after [`MAX_CLIENTS`]
/// others have been refused since its last request. That can delay a ban, and never causes one.
#[derive(Default)]
pub(crate) struct Strikes {
    hasher: RandomState,
    recent: HashMap<u64, Streak>,
    older: HashMap<u64, Streak>,
}

impl Strikes {
    /// Records a refusal. Returns true if the client has now ignored `limit` refusals in a row.
    pub(crate) fn record(
        &mut self,
        client: impl Hash,
        now: u64,
        retry_at: u64,
        limit: u32,
    ) -> bool {
        let client = self.hasher.hash_one(client);
        let known = self.recent.remove(&client).or_else(|| self.older.remove(&client));
        let Streak { began, strikes, .. } = (known.filter(|streak| now < streak.retry_at))
            .unwrap_or(Streak { began: now, retry_at, strikes: 0 });
        let strikes = strikes + u32::from(now.saturating_sub(began) >= GRACE_NS);
        if strikes >= limit {
            return true;
        }
        if self.recent.len() == MAX_CLIENTS {
            self.older = mem::take(&mut self.recent);
        }
        self.recent.insert(client, Streak { began, retry_at, strikes });
        false
    }
}

/// The addresses that have earned a ban, each with the rule that it ignored.
#[derive(Default)]
pub(crate) struct BanQueue {
    offenders: BTreeMap<Prefix, Arc<RequestRule>>,
    /// Bans that found the queue full. A client that goes on offending earns its ban again.
    pub(crate) overflowed: u64,
}

impl BanQueue {
    pub(crate) fn push(&mut self, offender: Prefix, rule: &Arc<RequestRule>) {
        if self.offenders.len() < MAX_CLIENTS {
            self.offenders.insert(offender, rule.clone());
        } else if !self.offenders.contains_key(&offender) {
            self.overflowed += 1;
        }
    }

    pub(crate) fn by_rule(self) -> Vec<(Arc<RequestRule>, Vec<Prefix>)> {
        let mut by_rule = BTreeMap::new();
        for (offender, rule) in self.offenders {
            by_rule.entry(rule.name.clone()).or_insert((rule, Vec::new())).1.push(offender);
        }
        by_rule.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use limiter_policy::{MILLISECOND as MS, Policy};

    use super::*;

    fn first_ban(times: impl IntoIterator<Item = u64>) -> Option<u64> {
        let mut strikes = Strikes::default();
        times.into_iter().find(|ms| strikes.record("client", ms * MS, (ms + 1000) * MS, 20))
    }

    #[test]
    fn a_client_that_keeps_asking_is_banned_after_the_grace_period_and_its_strikes() {
        assert_eq!(first_ban((0..5000).step_by(10)), Some(1190));
    }

    #[test]
    fn a_client_that_waits_is_never_banned_however_many_requests_it_has_in_flight() {
        assert_eq!(first_ban((0..100).flat_map(|round| round * 1200..round * 1200 + 200)), None);
    }

    #[test]
    fn a_flood_of_new_clients_is_bounded_and_does_not_hide_a_persistent_one() {
        let (mut strikes, mut banned) = (Strikes::default(), false);
        for round in 0..4 {
            banned = strikes.record("persistent", round * SECOND, u64::MAX, 3);
            for client in 0..MAX_CLIENTS - 1 {
                strikes.record((round, client), round * SECOND, u64::MAX, 3);
            }
        }
        assert!(banned && strikes.recent.len() + strikes.older.len() <= 2 * MAX_CLIENTS);
    }

    #[test]
    fn a_full_queue_counts_the_bans_that_it_has_no_room_for() {
        let policy = "[[request]]\nname = 'r'\nper = 'source'\nrate = '1/s'";
        let (policy, mut queue) = (policy.parse::<Policy>().unwrap(), BanQueue::default());
        for number in (0..MAX_CLIENTS as u32 + 7).chain([0]) {
            let offender = Prefix::new(Ipv4Addr::from_bits(number).into(), 32);
            queue.push(offender, &policy.requests.rules[0]);
        }
        assert_eq!((queue.overflowed, queue.by_rule()[0].1.len()), (7, MAX_CLIENTS));
    }
}
