//! Publishing policies, and following what is published.
//!
//! | Under `policy/` | Holds |
//! |---|---|
//! | `live/rollout` | The [`Rollout`] |
//! | `live/timer` | Nothing. It ends with an etcd lease, and the scheduled version is then due |
//! | `data/NUMBER-ID/…` | A version's files in chunks, and its outline |

mod data;
mod follow;
mod lifeline;
mod push;
mod rewrite;
mod rollout;

use anyhow::{Context, Result};
pub use data::{Packed, fetch};
pub use follow::{Following, Live, Published};
pub use lifeline::StoreAddresses;
pub use push::{Head, Push, Pushed};
pub use rollout::{Audience, Rollout, Stage, Version};

use super::{Entry, decode, keys};

const ROLLOUT: &str = "rollout";
const TIMER: &str = "timer";

fn live(name: &str) -> String {
    format!("{}live/{name}", keys::POLICY)
}

fn read_rollout(entry: Option<&Entry>) -> Result<Rollout> {
    let rollout = entry.map(|entry| decode(&entry.value)).transpose();
    Ok(rollout.context("cannot read the rollout")?.unwrap_or_default())
}
