//! What a host holds of the fleet's allowance: tokens taken ahead, and news of keys that are dry.

use std::collections::HashMap;

use limiter_policy::{SECOND, request::Key};

use super::{
    buckets::Bid,
    decision::{Room, Standing},
};

/// Keys beyond these ask the store for each request.
const MAX_KEYS: usize = 1 << 14;
/// A batch that goes faster than this is followed by a larger one, and any other by a smaller.
const BRISK_NS: u64 = SECOND;
/// After this long unused, what is left of a batch is lost.
const IDLE_NS: u64 = 60 * SECOND;
/// A refusal is believed for no longer, since another host may load a more generous policy.
const BELIEVED_NS: u64 = SECOND;

/// The store's answer about one claim.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grant {
    pub room: Room,
    /// What it charged: nothing if any rule refused, and otherwise at least the cost.
    pub tokens: u64,
    pub standing: Standing,
}

#[derive(Default)]
struct Batch {
    tokens: u64,
    size: u64,
    /// A batch is on its way, so other requests ask only for what they cost.
    awaited: bool,
    used: u64,
    heard: u64,
    standing: Standing,
    /// The cost that was refused, and when it will fit.
    dry: Option<(u64, u64)>,
}

#[derive(Default)]
pub struct Batches(HashMap<Key, Batch>);

impl Batches {
    /// Takes the cost from the key's batch, or repeats a refusal, or does not know.
    pub fn take(&mut self, bid: Bid, now: u64) -> Option<(Room, Standing)> {
        let batch = self.0.get_mut(&bid.key)?;
        let age = now.saturating_sub(batch.heard);
        let room = match batch.dry {
            _ if batch.tokens >= bid.cost => {
                (batch.tokens, batch.used) = (batch.tokens - bid.cost, now);
                Room::After(0)
            }
            Some((cost, until)) if cost == bid.cost && now < until && age < BELIEVED_NS => {
                Room::NoneFor(until - now)
            }
            _ => return None,
        };
        let Standing { remaining, whole_in } = batch.standing;
        let (remaining, whole_in) =
            (remaining + batch.tokens, whole_in.saturating_sub(age / SECOND));
        Some((room, Standing { remaining, whole_in }))
    }

    pub fn give_back(&mut self, bid: Bid) {
        self.0.entry(bid.key).and_modify(|batch| batch.tokens += bid.cost);
    }

    /// How much to ask the store for. No more than `most` is ever in hand.
    pub fn order(&mut self, bid: Bid, most: u64, now: u64) -> u64 {
        let Some(batch) = self.0.get_mut(&bid.key).filter(|it| !it.awaited) else {
            return bid.cost;
        };
        let brisk = now.saturating_sub(batch.heard) < BRISK_NS;
        batch.size = if brisk { batch.size * 2 } else { batch.size / 2 }.min(most).max(bid.cost);
        batch.awaited = batch.size > bid.cost;
        batch.size
    }

    /// Takes in the answer to an order, if one came. Returns the tokens in hand.
    pub fn receive(
        &mut self,
        bid: Bid,
        ordered: u64,
        grant: Option<(Grant, bool)>,
        now: u64,
    ) -> u64 {
        if ordered > bid.cost {
            self.0.entry(bid.key).and_modify(|batch| batch.awaited = false);
        }
        let Some((grant, batching)) = grant else { return 0 };
        let dry = match grant.room {
            Room::NoneFor(time) => Some((bid.cost, now + time)),
            _ => None,
        };
        let fits = self.0.len() < MAX_KEYS || self.0.contains_key(&bid.key);
        if !fits || !batching && dry.is_none() {
            return 0;
        }
        let batch = self.0.entry(bid.key).or_default();
        batch.tokens += grant.tokens.saturating_sub(bid.cost);
        batch.size = batch.size.max(bid.cost);
        (batch.heard, batch.used, batch.standing, batch.dry) = (now, now, grant.standing, dry);
        batch.tokens
    }

    pub fn sweep(&mut self, now: u64) {
        self.0.retain(|_, batch| {
            now.saturating_sub(batch.used) < if batch.tokens > 0 { IDLE_NS } else { 2 * BRISK_NS }
        });
    }
}
