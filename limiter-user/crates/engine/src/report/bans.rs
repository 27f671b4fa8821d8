//! The report that `limiter bans` prints.

use std::{cmp::Reverse, fmt, time::Duration};

use limiter_policy::{Prefix, RuleName, format_duration};
use serde::{Deserialize, Serialize};

use super::table::Table;
use crate::compile::{Ban, BanTable, Owner};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BanList {
    pub bans: Vec<ListedBan>,
}

/// A packet rule's ban on a prefix, or the longest of the manual bans on it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ListedBan {
    pub prefix: Prefix,
    /// `None` if the ban never ends.
    pub seconds_left: Option<f64>,
    /// The packet rule that made the ban, which then covers only the traffic that this rule matches.
    pub rule: Option<RuleName>,
    /// False while all dropping is off, or while the ban's rule is in shadow or disabled.
    pub enforced: bool,
    pub by: Option<String>,
    pub reason: Option<String>,
    /// Every manual ban on the prefix, the longest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub owners: Vec<OwnedBan>,
}

/// One owner's ban on a prefix.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OwnedBan {
    owner: Owner,
    seconds_left: Option<f64>,
    by: Option<String>,
    reason: Option<String>,
}

impl ListedBan {
    /// Describes a manual ban at the monotonic time `now`.
    pub fn manual(prefix: Prefix, ban: &Ban, now: u64, enforced: bool) -> Self {
        let seconds_left =
            (ban.deadline != Ban::FOREVER).then(|| ban.deadline.saturating_sub(now) as f64 / 1e9);
        let by = Some(if ban.fleet { format!("{} (fleet)", ban.by) } else { ban.by.clone() });
        let reason = ban.reason.clone();
        Self { prefix, seconds_left, rule: None, enforced, by, reason, owners: Vec::new() }
    }
}

impl BanList {
    /// Lists each prefix that has a manual ban running at the monotonic time `now`.
    pub fn manual(table: &BanTable, now: u64, enforced: bool) -> Self {
        let mut running = Vec::from_iter(table.iter().filter(|(.., ban)| ban.deadline > now));
        running.sort_by_key(|&(prefix, _, ban)| (prefix, Reverse(ban.deadline)));
        let owned = |&(prefix, owner, ban): &(Prefix, &Owner, &Ban)| {
            let ListedBan { seconds_left, by, reason, .. } =
                ListedBan::manual(prefix, ban, now, enforced);
            OwnedBan { owner: owner.clone(), seconds_left, by, reason }
        };
        let bans = running.chunk_by(|a, b| a.0 == b.0).map(|on_prefix| {
            let (prefix, _, longest) = on_prefix[0];
            let owners = on_prefix.iter().map(owned).collect();
            ListedBan { owners, ..ListedBan::manual(prefix, longest, now, enforced) }
        });
        Self { bans: bans.collect() }
    }
}

impl fmt::Display for BanList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.bans.is_empty() {
            return writeln!(f, "Nobody is banned");
        }
        // The BY column is enough to tell the other owners apart.
        let mut owners = self.bans.iter().flat_map(|ban| &ban.owners);
        let shows_owners = owners.any(|ban| matches!(ban.owner, Owner::Named(_)));
        let mut table = Table::new(match shows_owners {
            true => &["ADDRESS", ">ENDS IN", "OWNER", "BY", "REASON"],
            false => &["ADDRESS", ">ENDS IN", "BY", "REASON"],
        });
        for ban in &self.bans {
            let mut row =
                |seconds: Option<f64>, owner, by: Option<String>, reason: Option<String>| {
                    let idle = if ban.enforced { "" } else { " (not enforced)" };
                    let cells = [
                        Some(ban.prefix.to_string()),
                        Some(seconds.map_or("never".into(), format_rounded_up)),
                        shows_owners.then_some(owner),
                        Some(by.unwrap_or_default() + idle),
                        Some(reason.unwrap_or_default()),
                    ];
                    table.row(cells.into_iter().flatten());
                };
            if ban.owners.is_empty() {
                let by = ban.rule.as_ref().map(|rule| format!("rule {rule}")).or(ban.by.clone());
                row(ban.seconds_left, String::new(), by, ban.reason.clone());
            }
            for OwnedBan { owner, seconds_left, by, reason } in ban.owners.iter().cloned() {
                row(seconds_left, owner.to_string(), by, reason);
            }
        }
        table.fmt(f)
    }
}

/// Names the first prefix and counts the others. Returns `None` if there are no prefixes.
pub fn first_of(prefixes: &[Prefix]) -> Option<String> {
    Some(match prefixes.split_first()? {
        (only, []) => only.to_string(),
        (first, rest) => format!("{first} and {} more", rest.len()),
    })
}

/// Formats a time, rounded up to the largest unit of which it holds at least two.
pub(crate) fn format_rounded_up(seconds: f64) -> String {
    let unit =
        [86_400.0, 3600.0, 60.0].into_iter().find(|unit| seconds >= 2.0 * unit).unwrap_or(1.0);
    format_duration(Duration::from_secs_f64((seconds / unit).ceil().max(1.0) * unit))
}
