//! Keeps the fleet's kill switches. There is a key for all dropping and one for each rule, and a
//! key exists while its subject is disabled.

use anyhow::Result;
use etcd_client::{DeleteOptions, TxnOp};
use limiter_engine::report::{Changed, Outcome};
use limiter_policy::RuleName;
use serde::{Deserialize, Serialize};

use super::{Entries, Etcd, decode, encode, history, keys};

const ALL: &str = "all";
const RULES: &str = "rules/";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    /// The disabled rule, or `None` if all dropping is disabled.
    pub rule: Option<RuleName>,
    pub by: String,
    /// A random number, so that a host which has overridden one `disable` still obeys the next.
    id: u32,
}

fn key(rule: Option<&RuleName>) -> String {
    match rule {
        Some(rule) => format!("{}{RULES}{rule}", keys::SWITCHES),
        None => format!("{}{ALL}", keys::SWITCHES),
    }
}

/// Decodes the keys under [`keys::SWITCHES`]. A key whose value cannot be read still counts, so a
/// kill switch works on a host of any release.
pub fn read(entries: &Entries) -> Vec<Switch> {
    let switches = entries.iter().filter_map(|(name, entry)| {
        let rule = match name.as_str() {
            ALL => None,
            name => Some(name.strip_prefix(RULES)?.parse().ok()?),
        };
        let (by, id) = decode::<Switch>(&entry.value)
            .map_or(("somebody".into(), entry.revision as u32), |switch| (switch.by, switch.id));
        Some(Switch { rule, by, id })
    });
    switches.collect()
}

pub async fn disable(etcd: &Etcd, rule: Option<RuleName>) -> Result<Outcome> {
    let changed = Changed::Disabled { rule: rule.clone() };
    let event = history::event("disable", changed.summary(), None);
    let switch = Switch { rule, by: event.who.clone(), id: fastrand::u32(..) };
    let put = TxnOp::put(key(switch.rule.as_ref()), encode(&switch), None);
    history::commit(etcd, Vec::new(), vec![put], &event).await?;
    Ok(changed.into())
}

/// Enables a rule again. With no rule named, it undoes every [`disable`].
pub async fn enable(etcd: &Etcd, rule: Option<RuleName>) -> Result<Outcome> {
    let off = read(&etcd.list(keys::SWITCHES).await?.0);
    let mut warnings = Vec::new();
    if !off.iter().any(|switch| rule.is_none() || switch.rule == rule) {
        warnings.push("the fleet had not disabled that; a host's own `disable` still holds".into());
    }
    if rule.is_some() && off.iter().any(|switch| switch.rule.is_none()) {
        warnings.push("all dropping is still disabled; `enable` with no rule turns it on".into());
    }
    let deletion = match &rule {
        Some(rule) => TxnOp::delete(key(Some(rule)), None),
        None => TxnOp::delete(keys::SWITCHES, Some(DeleteOptions::new().with_prefix())),
    };
    let changed = Changed::Enabled { rule };
    let event = history::event("enable", changed.summary(), None);
    history::commit(etcd, Vec::new(), vec![deletion], &event).await?;
    Ok(Outcome { changed, warnings })
}
