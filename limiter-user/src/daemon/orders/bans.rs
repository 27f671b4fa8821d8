//! Bans whom the fleet has banned.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, anyhow};
use limiter_engine::{compile::Ban, report::figures::counted};
use limiter_fleet::{Entries, Etcd, bans::Order, decode, keys};
use limiter_host::{kernel, live::Ordered};
use limiter_policy::Prefix;
use tokio::{task::JoinSet, time::sleep};

use super::{
    Member, PAUSE,
    account::{Subject, Troubles},
};
use crate::daemon::keeper::{Keeper, log};

/// How many timers are asked after at once.
const AT_ONCE: usize = 64;

/// The revision of each ban's key when it was carried out.
type Heeded = BTreeMap<Prefix, i64>;

/// What the store has, and the host has not heeded.
#[derive(Default)]
struct News {
    standing: Heeded,
    /// By timer and order, which prefixes that were banned together share.
    orders: BTreeMap<(i64, Vec<u8>), Vec<Prefix>>,
}

pub async fn follow(mut member: Member, troubles: Troubles) {
    let (mut mirror, mut heeded) = (member.etcd.mirror(keys::BANS), Heeded::new());
    mirror.changed().await;
    loop {
        let news = News::among(&mirror.entries(), &heeded);
        let result = heed(&member, news, &mut heeded).await;
        if result.as_ref().is_err_and(Etcd::is_unreachable) {
            sleep(PAUSE).await;
            continue;
        }
        troubles.note(Subject::Bans, &result);
        tokio::select! {
            () = mirror.changed() => {}
            // The new policy may have the allow that makes a ban safe.
            Ok(()) = member.version.changed(), if result.is_err() => {}
        }
    }
}

impl News {
    fn among(entries: &Entries, heeded: &Heeded) -> Self {
        let mut news = Self::default();
        for (name, entry) in entries {
            let Ok(prefix) = name.parse() else { continue };
            news.standing.insert(prefix, entry.revision);
            if heeded.get(&prefix) != Some(&entry.revision) {
                news.orders.entry((entry.lease, entry.value.clone())).or_default().push(prefix);
            }
        }
        news
    }
}

async fn heed(member: &Member, News { standing, orders }: News, heeded: &mut Heeded) -> Result<()> {
    let (mut ordered, mut refused) = (Vec::new(), Vec::new());
    let mut orders = orders.into_iter().peekable();
    while orders.peek().is_some() {
        let mut asking = JoinSet::new();
        for ((timer, order), prefixes) in orders.by_ref().take(AT_ONCE) {
            match decode(&order) {
                Ok(order) => drop(asking.spawn(time(member.etcd.clone(), timer, order, prefixes))),
                Err(error) => {
                    refused.extend(prefixes.into_iter().map(|it| (it, error.to_string())))
                }
            }
        }
        for timed in asking.join_all().await {
            ordered.push(timed?);
        }
    }
    let prefixes = BTreeSet::from_iter(standing.keys().copied());
    let work = move |keeper: &mut Keeper| {
        let followed = keeper.kernel()?.operator.follow_bans(&prefixes, ordered)?;
        followed.outcomes.iter().for_each(|(outcome, caller)| log(outcome, caller));
        Ok(followed.refused)
    };
    refused.extend(member.ask(work).await.context("cannot follow the fleet's bans")?);
    *heeded = standing;
    for (prefix, _) in &refused {
        heeded.remove(prefix);
    }
    refused.first().map_or(Ok(()), |(_, why)| {
        Err(anyhow!("{} of the fleet's not made: {why}", counted(refused.len() as u64, "ban")))
    })
}

/// Sets the ban's end on this host's monotonic clock, by what the store says is left of it.
async fn time(etcd: Etcd, timer: i64, order: Order, prefixes: Vec<Prefix>) -> Result<Ordered> {
    let Order { since, by, reason, time, force } = order;
    let time = match time {
        Some(time) => Some(etcd.time_left(timer).await?.min(time)),
        None => None,
    };
    let ban = Ban { deadline: Ban::deadline(kernel::now(), time), since, by, reason, fleet: true };
    Ok(Ordered { prefixes, ban, time, force })
}
