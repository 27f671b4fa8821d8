//! Tells a client that ignores its 429s from one that waits as it is told.

use std::hash::{BuildHasher, Hash};

use foldhash::fast::RandomState;
use limiter_policy::SECOND;

const CLIENTS: usize = 1 << 16;
/// Requests that were on their way when the first refusal left have ignored nothing.
const GRACE_NS: u64 = SECOND;

/// A run of refusals, each of which came before the wait given with the last was over.
#[derive(Clone, Copy, Default)]
struct Run {
    client: u64,
    began: u64,
    told_until: u64,
    strikes: u32,
}

/// Two clients in one place overwrite each other, which can put a ban off and never causes one.
#[derive(Default)]
pub struct Strikes {
    hasher: RandomState,
    runs: Vec<Run>,
}

impl Strikes {
    /// Notes a refusal, and says whether it is the `most`th that the client has brought on itself.
    pub fn refuse(&mut self, client: impl Hash, now: u64, told_until: u64, most: u32) -> bool {
        self.runs.resize(CLIENTS, Run::default());
        let client = self.hasher.hash_one(client);
        let run = &mut self.runs[client as usize % CLIENTS];
        if run.client != client || now >= run.told_until {
            *run = Run { client, began: now, told_until, strikes: 0 };
        }
        run.told_until = told_until;
        run.strikes += u32::from(now.saturating_sub(run.began) >= GRACE_NS);
        let out = run.strikes >= most;
        if out {
            *run = Run::default();
        }
        out
    }
}

#[cfg(test)]
mod tests {
    use limiter_policy::MILLISECOND as MS;

    use super::*;

    fn first_ban(times: impl IntoIterator<Item = u64>) -> Option<u64> {
        let mut strikes = Strikes::default();
        times.into_iter().find(|ms| strikes.refuse("client", ms * MS, (ms + 1000) * MS, 20))
    }

    #[test]
    fn a_client_that_goes_on_is_out_after_the_grace_and_its_strikes() {
        assert_eq!(first_ban((0..5000).step_by(10)), Some(1190));
    }

    #[test]
    fn one_that_waits_is_never_out_however_many_requests_it_has_on_their_way() {
        assert_eq!(first_ban((0..100).flat_map(|round| round * 1200..round * 1200 + 200)), None);
    }
}
