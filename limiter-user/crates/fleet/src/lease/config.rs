//! Holds the operators' settings for dividing budgets.

use std::{collections::BTreeMap, fmt, num::NonZeroU16, str::FromStr};

use limiter_policy::Rate;
use serde::{Deserialize, Serialize};

use super::{BudgetId, Share};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Config {
    /// The settings of each host or region that has any, by its name.
    pub members: BTreeMap<String, MemberConfig>,
    /// The emergency reserves, by the limit's name.
    pub reserves: BTreeMap<String, Reserve>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MemberConfig {
    pub weight: NonZeroU16,
    /// The member's guaranteed parts of budgets, by the limit's name.
    pub minimums: BTreeMap<String, Portion>,
    /// Whether the member is a region, whose share never expires. Only an operator may set this,
    /// since a member that could would keep all that it had borrowed.
    pub region: bool,
}

static DEFAULT_SETTINGS: MemberConfig =
    MemberConfig { weight: NonZeroU16::MIN, minimums: BTreeMap::new(), region: false };

impl Default for MemberConfig {
    fn default() -> Self {
        DEFAULT_SETTINGS.clone()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reserve {
    pub portion: Portion,
    pub released: bool,
}

/// A part of a budget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Portion {
    Percent(u8),
    Rate(Rate),
}

impl Config {
    pub(crate) fn settings(&self, member: &str) -> &MemberConfig {
        self.members.get(member).unwrap_or(&DEFAULT_SETTINGS)
    }

    /// Returns the part of `whole` that is held back for an emergency.
    pub(crate) fn held_back(&self, id: &BudgetId, whole: Share) -> Share {
        let reserve = self.reserves.get(id.limit()).filter(|reserve| !reserve.released);
        reserve.map_or(Share::NONE, |reserve| reserve.portion.of(id, whole))
    }
}

impl Portion {
    /// Returns this portion of `whole`, with a burst in proportion. A rate in another unit gives
    /// nothing.
    pub(crate) fn of(self, id: &BudgetId, whole: Share) -> Share {
        let rate = match self {
            Self::Percent(percent) => u128::from(whole.rate) * u128::from(percent) / 100,
            Self::Rate(rate) if rate.unit == id.unit() => Share::of(rate, 0).rate.into(),
            Self::Rate(_) => 0,
        };
        let rate = rate.min(whole.rate.into());
        let burst = u128::from(whole.burst) * rate / u128::from(whole.rate.max(1));
        Share { rate: rate as u64, burst: burst as u64 }
    }
}

impl FromStr for Portion {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return text.parse().map(Self::Rate).map_err(|mistake| mistake.to_string());
        };
        let percent = number.trim().parse().ok().filter(|&percent| percent <= 100);
        percent.map(Self::Percent).ok_or_else(|| "write a whole percentage up to 100%".into())
    }
}

impl fmt::Display for Portion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Percent(percent) => write!(f, "{percent}%"),
            Self::Rate(rate) => rate.fmt(f),
        }
    }
}
