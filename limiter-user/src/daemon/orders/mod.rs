//! Carries out the fleet's orders. Each kind has a task of its own, so that the kill switch waits
//! for no download.
//!
//! An order is carried out once. A local command therefore overrules it, until the fleet gives
//! another on that subject or the daemon starts again.

mod account;
mod bans;
mod policies;
mod switches;

use std::time::Duration;

use account::Troubles;

use super::Member;

/// After the store has failed to answer.
const PAUSE: Duration = Duration::from_secs(1);

pub fn follow(member: &Member, can_ban: bool) {
    let troubles = Troubles::default();
    tokio::spawn(switches::follow(member.clone(), troubles.clone()));
    if can_ban {
        tokio::spawn(bans::follow(member.clone(), troubles.clone()));
    }
    tokio::spawn(policies::follow(member.clone(), troubles.clone()));
    tokio::spawn(policies::follow_addresses(member.clone()));
    tokio::spawn(account::give(member.clone(), troubles));
}
