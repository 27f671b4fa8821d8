//! Implements the `limiter fleet` commands that are about budgets.

use std::num::NonZeroU16;

use anyhow::Result;
use clap::{Args, Subcommand};
use limiter_fleet::{
    Access, Etcd, Name,
    budget::{Command, survey},
    lease::Portion,
};
use limiter_policy::RuleName;

use super::Output;
use crate::cli::change::reason;

#[derive(Subcommand)]
pub(crate) enum Budget {
    /// Show each budget, and every member's demand and share
    Budgets(Access),
    /// Set a host's or region's weight, which decides its share when demand exceeds a budget
    Weight {
        /// The name of a host or region
        member: Name,
        /// From 1, the default, to 65535
        weight: NonZeroU16,
        #[command(flatten)]
        common: Common,
    },
    /// Guarantee a host or region a part of a budget; it is lent out while unused
    Minimum {
        /// The name of a host or region
        member: Name,
        /// The name of a limit with scope = "fleet"
        limit: RuleName,
        /// Such as 10% or 5k/s; 0% removes the guarantee
        amount: Portion,
        #[command(flatten)]
        common: Common,
    },
    /// Let a member divide its share among hosts of its own, and keep it while cut off
    Region {
        /// The name of a host or region
        member: Name,
        /// Treat it as a host again
        #[arg(long)]
        off: bool,
        #[command(flatten)]
        common: Common,
    },
    /// Hold back a part of a budget until `fleet release`
    Reserve {
        /// The name of a limit with scope = "fleet"
        limit: RuleName,
        /// Such as 20% or 10k/s; 0% removes the reserve
        amount: Portion,
        #[command(flatten)]
        common: Common,
    },
    /// Let the fleet use a budget's emergency reserve
    Release {
        /// The name of a limit with scope = "fleet"
        limit: RuleName,
        #[command(flatten)]
        common: Common,
    },
    /// Remove a host or region that is gone, and free what is set aside for it
    Forget {
        /// The name of a host or region
        member: Name,
        /// Even if it is still connected, or its lease still runs
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
pub(crate) struct Common {
    /// Why, for the fleet's history
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,
    #[command(flatten)]
    access: Access,
}

impl Budget {
    pub(crate) fn run(self, output: Output) -> Result<()> {
        let (command, Common { reason, access }) = match self {
            Self::Budgets(access) => {
                return Etcd::session(&access, async |etcd| output.print(&survey(&etcd).await?));
            }
            Self::Weight { member, weight, common } => (Command::Weight(member, weight), common),
            Self::Minimum { member, limit, amount, common } => {
                (Command::Minimum(member, limit, amount), common)
            }
            Self::Region { member, off, common } => (Command::Region(member, !off), common),
            Self::Reserve { limit, amount, common } => (Command::Reserve(limit, amount), common),
            Self::Release { limit, common } => (Command::Release(limit), common),
            Self::Forget { member, force, common } => (Command::Forget(member, force), common),
        };
        Etcd::session(&access, async |etcd| output.print(&command.execute(&etcd, reason).await?))
    }
}
