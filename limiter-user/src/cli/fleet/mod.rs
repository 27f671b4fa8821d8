//! `limiter fleet`, and the commands that reach a whole fleet when they are given `--fleet`.

mod budget;
mod push;
mod trust;

use anyhow::{Result, bail, ensure};
use clap::Subcommand;
use limiter_engine::report::Outcome;
use limiter_fleet::{
    Access, Etcd, bans, block_on, history, policy::Head, report::fleet::History, switches,
};
use limiter_host::api::{Caller, Change};

use super::Output;

#[derive(Subcommand)]
pub enum Fleet {
    /// Validate a policy, and publish it with its lists as the next version
    Push(push::Push),
    /// Show what is published, and how each host fares
    Status(Access),
    /// Show who changed what
    History {
        /// How many of the latest changes
        #[arg(long, value_name = "N", default_value_t = 50)]
        #[arg(value_parser = clap::value_parser!(u32).range(1..=history::KEPT.into()))]
        limit: u32,
        #[command(flatten)]
        access: Access,
    },
    /// Take a push back
    Rollback(push::Rollback),
    #[command(flatten)]
    Budget(budget::Budget),
    /// Make certificates and settings for a new store, and then its roles
    Setup(trust::Setup),
    /// Make credentials for more hosts, allocators or operators
    Issue(trust::Trust),
    /// Shut credentials out of the store
    Revoke(trust::Trust),
}

impl Fleet {
    pub fn run(self, output: Output) -> Result<()> {
        match self {
            Self::Push(push) => push.run(output),
            Self::Status(access) => block_on(async {
                output.print(&limiter_fleet::status(&Etcd::open(&access).await?).await?)
            }),
            Self::History { limit, access } => block_on(async {
                let events = history::read(&Etcd::open(&access).await?, limit).await?;
                output.print(&History { events })
            }),
            Self::Rollback(rollback) => rollback.run(output),
            Self::Budget(budget) => budget.run(output),
            Self::Setup(setup) => setup.run(output),
            Self::Issue(trust) => trust.issue(output),
            Self::Revoke(trust) => trust.revoke(output),
        }
    }
}

/// Has every host make `change`.
pub fn order(change: Change, access: &Access) -> Result<Outcome> {
    block_on(async {
        let etcd = Etcd::open(access).await?;
        match change {
            Change::Ban { prefixes, time, reason, force, .. } => {
                // Hosts guard their own lifelines, and know nothing of the operator's.
                if let Some(ssh) = Caller::this_process().ssh {
                    let you = ssh.client.ip();
                    ensure!(
                        force || !prefixes.iter().any(|prefix| prefix.contains(you)),
                        "you are logged in from {you}, which this would ban on every host, \
                         so nothing was banned. Use --force if you mean it"
                    );
                }
                bans::ban(&etcd, prefixes, time, reason, force).await
            }
            Change::Unban { prefixes, .. } => bans::unban(&etcd, prefixes).await,
            Change::Disable { rule } => {
                if let Some(rule) = &rule {
                    Head::read(&etcd).await?.require_rule(&etcd, rule).await?;
                }
                switches::disable(&etcd, rule).await
            }
            Change::Enable { rule } => switches::enable(&etcd, rule).await,
            _ => bail!("that is for one host at a time"),
        }
    })
}
