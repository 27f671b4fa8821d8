//! Reports this host's presence and status to etcd.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use limiter_fleet::{Etcd, encode, hosts::HostStatus, keys};
use tokio::{sync::watch, time::sleep};
use tracing::{error, info, warn};

use super::{Member, RETRY_DELAY};

const HEARTBEAT: Duration = Duration::from_secs(3);
/// The host counts as absent this long after its last heartbeat.
const PRESENCE_TTL: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Subject {
    Policy,
    Bans,
    Switches,
}

/// The host's current error on each subject, with the policy version that it kept from loading.
#[derive(Clone, Default)]
pub(super) struct Problems(watch::Sender<BTreeMap<Subject, (String, Option<u64>)>>);

impl Problems {
    pub fn note(&self, subject: Subject, result: &Result<()>) {
        self.note_with_version(subject, result, None);
    }

    /// Records or clears an error. An error that persists is logged only once.
    pub fn note_with_version(&self, subject: Subject, result: &Result<()>, version: Option<u64>) {
        self.0.send_modify(|problems| {
            let Err(problem) = result else { return drop(problems.remove(&subject)) };
            let problem = (format!("{problem:#}").trim_end().to_owned(), version);
            if problems.get(&subject) != Some(&problem) {
                error!("{}", problem.0);
            }
            problems.insert(subject, problem);
        });
    }
}

/// Keeps the host's presence key and status up to date, and reconnects after any failure.
pub(super) async fn publish(member: Member, problems: Problems) {
    let mut logged = None;
    loop {
        let register = async {
            let lease = member.etcd.start_timer(PRESENCE_TTL).await?;
            member.etcd.put_until(&format!("{}{}", keys::PRESENT, member.name), b"", lease).await?;
            anyhow::Ok(lease)
        };
        let result = match register.await {
            Ok(lease) => {
                info!("in touch with the fleet's store, as {}", member.name);
                logged = None;
                tokio::select! {
                    result = keep_alive(&member, lease) => result,
                    result = report(member.clone(), &problems) => result,
                }
            }
            Err(error) => Err(error),
        };
        // An outage is logged once, whichever etcd member was tried last. So is a refusal.
        if let Err(error) = result {
            let kind = Some(Etcd::is_unreachable(&error));
            if std::mem::replace(&mut logged, kind) != kind {
                warn!("{error:#}; the current policy stays in force");
            }
        }
        sleep(RETRY_DELAY).await;
    }
}

/// Renews the etcd lease of the presence key. Returns once that lease has expired.
async fn keep_alive(member: &Member, lease: i64) -> Result<()> {
    loop {
        sleep(HEARTBEAT).await;
        if !member.etcd.restart_timer(lease).await? {
            return Ok(());
        }
    }
}

/// Writes the host's status to etcd whenever it changes.
async fn report(mut member: Member, problems: &Problems) -> Result<()> {
    let (key, mut problems) = (format!("{}{}", keys::HOSTS, member.name), problems.0.subscribe());
    let mut written = None;
    loop {
        let current = problems.borrow_and_update().clone();
        let status = HostStatus {
            refused: current.values().find_map(|(_, version)| *version),
            problems: current.into_values().map(|(problem, _)| problem).collect(),
            cohorts: member.cohorts.clone(),
            ..current_status(&member).await?
        };
        if written.as_ref() != Some(&status) {
            member.etcd.put(&key, &encode(&status.clone().bounded())).await?;
            written = Some(status);
        }
        tokio::select! {
            _ = problems.changed() => {}
            Ok(()) = member.version.changed() => {}
            // `disable` can write to the pins directly, without the daemon.
            () = sleep(HEARTBEAT) => {}
        }
    }
}

async fn current_status(member: &Member) -> Result<HostStatus> {
    member
        .ask(|event_loop| {
            let (status, source) =
                (event_loop.overview.status().unwrap_or_default(), &event_loop.policies.source);
            Ok(HostStatus {
                policy: source.pushed.as_ref().map(|pushed| pushed.version.number),
                origin: source.pushed.as_ref().map(|pushed| pushed.version.origin),
                overridden: source.is_overridden(),
                disabled: status.disabled,
                shadow: status.shadow,
                ..HostStatus::default()
            })
        })
        .await
}
