//! The report of `bans`.

use std::{fmt, time::Duration};

use limiter_policy::{Prefix, RuleName, format_duration};
use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::compile::Ban;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BanList {
    pub bans: Vec<ListedBan>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedBan {
    pub prefix: Prefix,
    /// `None` for good.
    pub seconds_left: Option<f64>,
    /// The rule that made it, and whose traffic alone it reaches. `None` for a manual ban.
    pub rule: Option<RuleName>,
    /// False while its rule is in shadow or disabled.
    pub enforced: bool,
    pub by: Option<String>,
    pub reason: Option<String>,
}

impl ListedBan {
    /// Describes a manual ban at the monotonic time `now`.
    pub fn manual(prefix: Prefix, ban: &Ban, now: u64, enforced: bool) -> Self {
        let seconds_left =
            (ban.deadline != Ban::FOREVER).then(|| ban.deadline.saturating_sub(now) as f64 / 1e9);
        let by = Some(if ban.fleet { format!("{} (fleet)", ban.by) } else { ban.by.clone() });
        Self { prefix, seconds_left, rule: None, enforced, by, reason: ban.reason.clone() }
    }
}

impl fmt::Display for BanList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.bans.is_empty() {
            return writeln!(f, "Nobody is banned");
        }
        let mut table = Table::new(&["ADDRESS", ">ENDS IN", "BY", "REASON"]);
        for ban in &self.bans {
            let left = ban.seconds_left.map_or("never".into(), roughly);
            let by = ban
                .rule
                .as_ref()
                .map(|rule| format!("rule {rule}"))
                .or(ban.by.clone())
                .unwrap_or_default();
            let by = if ban.enforced { by } else { by + " (not enforced)" };
            table.row([ban.prefix.to_string(), left, by, ban.reason.clone().unwrap_or_default()]);
        }
        table.fmt(f)
    }
}

/// Rounded up to the largest unit that still leaves two of it.
pub fn roughly(seconds: f64) -> String {
    let unit =
        [86_400.0, 3600.0, 60.0].into_iter().find(|unit| seconds >= 2.0 * unit).unwrap_or(1.0);
    format_duration(Duration::from_secs_f64((seconds / unit).ceil().max(1.0) * unit))
}
