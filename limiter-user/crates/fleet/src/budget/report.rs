//! Defines what `limiter fleet budgets` prints.

use std::{collections::BTreeMap, fmt};

use limiter_engine::{
    compile::BudgetId,
    report::{
        figures::{burst, rate},
        table::Table,
    },
};
use limiter_policy::{Unit, printable};
use serde::Serialize;

use crate::lease::BudgetState;

/// The state of all budgets. Rates are in packets or bytes a second, and times in seconds.
#[derive(Serialize)]
pub struct Survey {
    /// The allocator that led last, unless it has stepped down.
    pub allocator: Option<Leader>,
    pub budgets: Vec<Budget>,
    pub members: Vec<Member>,
    pub notices: Vec<String>,
}

#[derive(Serialize)]
pub struct Leader {
    pub name: String,
    pub epoch: i64,
    pub silent_for: f64,
    #[serde(rename = "at_work")]
    pub is_alive: bool,
}

#[derive(Serialize)]
pub struct Budget {
    pub limit: String,
    pub unit: Unit,
    /// The budget's rate or, in a region, the region's share of it.
    pub rate: f64,
    pub burst: u64,
    pub policy_version: u64,
    pub demand: f64,
    /// The most that all members together can have in force.
    pub lent: f64,
    /// The part of `lent` that is set aside as fallbacks.
    pub fallbacks: f64,
    /// The emergency reserve, as the operator wrote it.
    pub reserve: Option<String>,
    pub held_back: f64,
}

/// A host or a region.
#[derive(Serialize)]
pub struct Member {
    pub name: String,
    pub weight: u16,
    pub region: bool,
    #[serde(flatten)]
    pub holdings: Holdings,
}

#[derive(Clone, Default, Serialize)]
pub struct Holdings {
    /// The lease's age, or `None` if the member has never had a lease.
    pub lease_age: Option<f64>,
    pub lease_epoch: Option<u64>,
    pub lease_policy_version: Option<u64>,
    pub lapsed: bool,
    pub shares: Vec<Holding>,
}

#[derive(Clone, Serialize)]
pub struct Holding {
    pub limit: String,
    pub unit: Unit,
    /// The demand is `None` if the member is silent or lacks the limit.
    pub demand: Option<f64>,
    pub share: f64,
    pub burst: u64,
    pub fallback: f64,
    pub minimum: Option<String>,
}

impl Holdings {
    pub(crate) const HEADINGS: [&str; 4] = ["LIMIT", ">DEMAND", ">SHARE", "LEASE AGE"];

    /// Returns the cells under [`HEADINGS`](Self::HEADINGS), in one row for each share and at least
    /// one row.
    pub(crate) fn rows(&self) -> Vec<[String; 4]> {
        let age = match self.lease_age {
            None => "none yet".into(),
            Some(age) if self.lapsed => format!("{age:.0}s, LAPSED"),
            Some(age) => format!("{age:.1}s"),
        };
        let row = |Holding { limit, unit, demand, share, .. }: &Holding| {
            let demand = demand.map_or("-".into(), |demand| rate(demand, *unit));
            [limit.clone(), demand, rate(*share, *unit), age.clone()]
        };
        match self.shares.is_empty() {
            true => vec![["".into(), "".into(), "".into(), age]],
            false => self.shares.iter().map(row).collect(),
        }
    }
}

impl fmt::Display for Survey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.allocator {
            Some(Leader { name, epoch, is_alive: true, .. }) => {
                writeln!(f, "The allocator {} leads, in epoch {epoch}", printable(name))?;
            }
            Some(Leader { name, silent_for, .. }) => {
                writeln!(
                    f,
                    "The allocator {} has been SILENT for {silent_for:.0}s",
                    printable(name)
                )?;
            }
            None => writeln!(f, "No allocator leads; start `limiter control`")?,
        }
        if !self.budgets.is_empty() {
            let headings =
                ["BUDGET", ">RATE", ">BURST", ">DEMAND", ">LENT", ">FALLBACKS", "RESERVE"];
            let mut table = Table::new(&headings);
            for it in &self.budgets {
                let [whole, demand, lent, fallbacks] =
                    [it.rate, it.demand, it.lent, it.fallbacks].map(|amount| rate(amount, it.unit));
                let state = if it.held_back > 0.0 { "held back" } else { "released" };
                let reserve = it.reserve.as_ref().map(|reserve| format!("{reserve}, {state}"));
                let (burst, reserve) = (burst(it.burst, it.unit), reserve.unwrap_or_default());
                table.row([&it.limit, &whole, &burst, &demand, &lent, &fallbacks, &reserve]);
            }
            write!(f, "\n{table}")?;
        }
        if !self.members.is_empty() {
            let headings =
                [&["MEMBER", ">WEIGHT"], &Holdings::HEADINGS[..], &[">FALLBACK", ">MINIMUM"]];
            let mut table = Table::new(&headings.concat());
            for Member { name, weight, region, holdings } in &self.members {
                let name = if *region { format!("{name} (region)") } else { name.clone() };
                for (index, cells) in holdings.rows().into_iter().enumerate() {
                    let floors = holdings.shares.get(index).into_iter().flat_map(|it| {
                        [rate(it.fallback, it.unit), it.minimum.clone().unwrap_or_default()]
                    });
                    table.row(
                        [name.clone(), weight.to_string()].into_iter().chain(cells).chain(floors),
                    );
                }
            }
            write!(f, "\n{table}")?;
        }
        self.notices.iter().try_for_each(|notice| write!(f, "\nwarning: {notice}\n"))
    }
}

/// Returns the problems with the budgets that an operator should mend.
pub(crate) fn notices(states: &BTreeMap<BudgetId, BudgetState>) -> Vec<String> {
    let of = |(id, state): (&BudgetId, &BudgetState)| {
        let limit = printable(id.limit());
        let fallbacks_do_not_fit = format!(
            "the fallbacks of \"{limit}\" do not all fit in its budget, so members get smaller ones; \
             lower the fallback, or `limiter fleet forget` hosts that are gone"
        );
        let burst_too_small = format!(
            "the burst of \"{limit}\" is less than a packet for each member, so some get no share; \
             raise the burst"
        );
        [
            state.fallbacks_do_not_fit.then_some(fallbacks_do_not_fit),
            state.burst_too_small.then_some(burst_too_small),
        ]
    };
    states.iter().flat_map(of).flatten().collect()
}
