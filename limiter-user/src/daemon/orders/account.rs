//! Tells the store that this host is there, and how it fares.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use limiter_fleet::{Etcd, encode, hosts::Account, keys};
use tokio::{sync::watch, time::sleep};
use tracing::{error, info, warn};

use super::{Member, PAUSE};

const HEARTBEAT: Duration = Duration::from_secs(3);
/// How long after its last heartbeat a host is taken to be absent.
const PRESENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Policy,
    Bans,
    Switches,
}

/// What the host could not do, and the version that it could not load for that reason.
#[derive(Clone, Default)]
pub struct Troubles(watch::Sender<BTreeMap<Subject, (String, Option<u64>)>>);

impl Troubles {
    pub fn note(&self, subject: Subject, result: &Result<()>) {
        self.note_of_version(subject, result, None);
    }

    /// A trouble that lasts is logged once.
    pub fn note_of_version(&self, subject: Subject, result: &Result<()>, version: Option<u64>) {
        self.0.send_modify(|troubles| {
            let Err(trouble) = result else { return drop(troubles.remove(&subject)) };
            let trouble = (format!("{trouble:#}").trim_end().to_owned(), version);
            if troubles.get(&subject) != Some(&trouble) {
                error!("{}", trouble.0);
            }
            troubles.insert(subject, trouble);
        });
    }
}

pub async fn give(member: Member, troubles: Troubles) {
    let mut complaint = None;
    loop {
        let arrive = async {
            let timer = member.etcd.start_timer(PRESENCE).await?;
            member.etcd.put_until(&format!("{}{}", keys::PRESENT, member.name), b"", timer).await?;
            anyhow::Ok(timer)
        };
        let result = match arrive.await {
            Ok(timer) => {
                info!("in touch with the fleet's store, as {}", member.name);
                complaint = None;
                tokio::select! {
                    result = stay(&member, timer) => result,
                    result = report(member.clone(), &troubles) => result,
                }
            }
            Err(error) => Err(error),
        };
        // Once for an outage, whichever member was tried last, and once for a refusal.
        if let Err(error) = result {
            let kind = Some(Etcd::is_unreachable(&error));
            if std::mem::replace(&mut complaint, kind) != kind {
                warn!("{error:#}; the policy in force stays so");
            }
        }
        sleep(PAUSE).await;
    }
}

/// Returns if the host has been taken to be absent.
async fn stay(member: &Member, timer: i64) -> Result<()> {
    loop {
        sleep(HEARTBEAT).await;
        if !member.etcd.restart_timer(timer).await? {
            return Ok(());
        }
    }
}

async fn report(mut member: Member, troubles: &Troubles) -> Result<()> {
    let (key, mut troubles) = (format!("{}{}", keys::HOSTS, member.name), troubles.0.subscribe());
    let mut told = None;
    loop {
        let current = troubles.borrow_and_update().clone();
        let account = Account {
            refused: current.values().find_map(|(_, version)| *version),
            problems: current.into_values().map(|(trouble, _)| trouble).collect(),
            cohorts: member.cohorts.clone(),
            ..observe(&member).await?
        };
        if told.as_ref() != Some(&account) {
            member.etcd.put(&key, &encode(&account.clone().bounded())).await?;
            told = Some(account);
        }
        tokio::select! {
            _ = troubles.changed() => {}
            Ok(()) = member.version.changed() => {}
            // The kill switch can be thrown behind the daemon's back.
            () = sleep(HEARTBEAT) => {}
        }
    }
}

async fn observe(member: &Member) -> Result<Account> {
    member
        .ask(|keeper| {
            let (status, source) =
                (keeper.overview.status().unwrap_or_default(), &keeper.policies.source);
            Ok(Account {
                policy: source.pushed.as_ref().map(|pushed| pushed.version.number),
                origin: source.pushed.as_ref().map(|pushed| pushed.version.origin),
                overridden: source.is_overridden(),
                disabled: status.disabled,
                shadow: status.shadow,
                ..Account::default()
            })
        })
        .await
}
