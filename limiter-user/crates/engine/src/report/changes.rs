//! What the commands that change something say they did.

use std::{fmt, time::Duration};

use limiter_policy::{Prefix, RuleName, format_duration};
use serde::{Deserialize, Serialize};

use super::figures::counted;
use crate::compile::Manifest;

/// Names the first few prefixes, and counts the rest.
fn some_of(prefixes: &[Prefix]) -> String {
    const SHOWN: usize = 5;
    let shown: Vec<_> = prefixes.iter().take(SHOWN).map(Prefix::to_string).collect();
    match prefixes.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        rest => format!("{} and {rest} more", shown.join(", ")),
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reloaded {
    /// False for a dry run.
    pub applied: bool,
    pub policy_version: u32,
    pub changes: Vec<RuleChange>,
    pub unchanged: usize,
    /// The seconds within which `confirm` must follow.
    pub confirm_within: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleChange {
    pub name: RuleName,
    /// The rule in plain words; `None` for one that is added.
    pub before: Option<String>,
    /// `None` for one that is removed.
    pub after: Option<String>,
    /// Whether a limit's buckets start full.
    pub buckets_start_full: bool,
}

impl Reloaded {
    pub fn new(old: Option<&Manifest>, new: &Manifest, applied: bool) -> Self {
        let mut changes = Vec::new();
        for rule in new.written() {
            let before = old.and_then(|old| old.rule(rule.name.as_str()));
            let fresh = rule
                .buckets
                .is_some_and(|buckets| old.is_none_or(|old| old.limit(buckets.id).is_none()));
            if before.is_none_or(|before| {
                (&before.description, before.digest) != (&rule.description, rule.digest)
            }) {
                let (before, after) = (
                    before.map(|before| before.description.clone()),
                    Some(rule.description.clone()),
                );
                changes.push(RuleChange {
                    name: rule.name.clone(),
                    before,
                    after,
                    buckets_start_full: fresh,
                });
            }
        }
        let unchanged = new.written().count() - changes.len();
        for rule in old
            .iter()
            .flat_map(|old| old.written())
            .filter(|rule| new.rule(rule.name.as_str()).is_none())
        {
            changes.push(RuleChange {
                name: rule.name.clone(),
                before: Some(rule.description.clone()),
                after: None,
                buckets_start_full: false,
            });
        }
        Self { applied, policy_version: new.generation, changes, unchanged, confirm_within: None }
    }

    /// `1 added, 2 changed, 0 removed, 5 unchanged`
    pub fn summary(&self) -> String {
        let count = |had, has| {
            self.changes
                .iter()
                .filter(|change| (change.before.is_some(), change.after.is_some()) == (had, has))
                .count()
        };
        format!(
            "{} added, {} changed, {} removed, {} unchanged",
            count(false, true),
            count(true, true),
            count(true, false),
            self.unchanged
        )
    }
}

impl fmt::Display for Reloaded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for RuleChange { name, before, after, buckets_start_full } in &self.changes {
            match (before, after) {
                (Some(before), Some(after)) if before == after => {
                    writeln!(f, "~ {name}\n    its addresses have changed")?
                }
                (Some(before), Some(after)) => {
                    writeln!(f, "~ {name}\n    was {before}\n    now {after}")?
                }
                (None, Some(after)) => writeln!(f, "+ {name}\n    {after}")?,
                (before, None) => {
                    writeln!(f, "- {name}\n    {}", before.as_deref().unwrap_or_default())?
                }
            }
            if *buckets_start_full {
                writeln!(f, "    its buckets start full")?;
            }
        }
        match self.applied {
            true => writeln!(
                f,
                "Policy version {} is in force: {}",
                self.policy_version,
                self.summary()
            )?,
            false => writeln!(f, "Nothing was changed. A reload would leave {}", self.summary())?,
        }
        match self.confirm_within {
            Some(seconds) => {
                writeln!(f, "It goes back in {}s unless `limiter confirm` follows", seconds.ceil())
            }
            None => Ok(()),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "change", rename_all = "kebab-case")]
pub enum Changed {
    Reloaded(Reloaded),
    Confirmed {
        policy_version: u32,
    },
    Banned {
        prefixes: Vec<Prefix>,
        /// `None` for good.
        seconds: Option<f64>,
    },
    Unbanned {
        prefixes: Vec<Prefix>,
        rule_bans: usize,
    },
    /// `rule` is `None` for all dropping.
    Disabled {
        rule: Option<RuleName>,
    },
    Enabled {
        rule: Option<RuleName>,
    },
    Detached {
        interfaces: Vec<String>,
    },
}

impl Changed {
    /// One line, for the logs.
    pub fn summary(&self) -> String {
        match self {
            Self::Reloaded(reloaded) => {
                format!("Loaded policy version {}: {}", reloaded.policy_version, reloaded.summary())
            }
            Self::Confirmed { policy_version } => {
                format!("Confirmed policy version {policy_version}")
            }
            Self::Banned { prefixes, seconds: None } => {
                format!("Banned {} for good", some_of(prefixes))
            }
            Self::Banned { prefixes, seconds: Some(seconds) } => {
                format!(
                    "Banned {} for {}",
                    some_of(prefixes),
                    format_duration(Duration::from_secs_f64(*seconds))
                )
            }
            Self::Unbanned { prefixes, rule_bans } => {
                match (prefixes.is_empty(), counted(*rule_bans as u64, "ban")) {
                    (true, _) if *rule_bans == 0 => "There was no such ban".into(),
                    (true, bans) => format!("Lifted {bans} made by rules"),
                    (false, _) if *rule_bans == 0 => format!("Unbanned {}", some_of(prefixes)),
                    (false, bans) => {
                        format!("Unbanned {}, and lifted {bans} made by rules", some_of(prefixes))
                    }
                }
            }
            Self::Disabled { rule: None } => {
                "Disabled all dropping; packets are still counted".into()
            }
            Self::Disabled { rule: Some(rule) } => {
                format!("Disabled \"{rule}\"; its packets are still counted")
            }
            Self::Enabled { rule: None } => "Enabled every rule".into(),
            Self::Enabled { rule: Some(rule) } => format!("Enabled \"{rule}\""),
            Self::Detached { interfaces } if interfaces.is_empty() => "Nothing was attached".into(),
            Self::Detached { interfaces } => format!("Detached from {}", interfaces.join(", ")),
        }
    }
}

/// A change, and what its maker should know.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Outcome {
    #[serde(flatten)]
    pub changed: Changed,
    pub warnings: Vec<String>,
}

impl From<Changed> for Outcome {
    fn from(changed: Changed) -> Self {
        Self { changed, warnings: Vec::new() }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.changed {
            Changed::Reloaded(reloaded) => reloaded.fmt(f),
            changed => writeln!(f, "{}", changed.summary()),
        }
    }
}
