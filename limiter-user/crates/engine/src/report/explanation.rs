//! The report of `explain`.

use std::fmt;

use limiter_policy::RuleName;
use serde::{Deserialize, Serialize};

use super::{Balance, BanList, ListedBan, Probe, bans::roughly, table::Table};
use crate::compile::Role;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Explanation {
    pub packet: Probe,
    pub verdict: Fate,
    pub reason: Cause,
    /// The rule that decides, if one does.
    pub rule: Option<RuleName>,
    /// Why nothing at all is dropped, if that is so.
    pub off: Option<RuleState>,
    /// Whether the source is a known client. `None` under a policy that does not ask.
    pub known: Option<bool>,
    /// In the order in which they are asked.
    pub rules: Vec<MetRule>,
    /// The manual bans on the source.
    pub bans: Vec<ListedBan>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Fate {
    Pass,
    Drop,
    WouldDrop,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cause {
    Admitted,
    Allowed,
    Denied,
    Limited,
    Banned,
    Challenged,
    Rejected,
    Redirected,
    Marked,
    WouldMark,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum RuleState {
    Enforced,
    Shadow,
    Disabled,
    Unconfirmed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MetRule {
    pub name: RuleName,
    pub role: Role,
    pub state: RuleState,
    pub bucket: Option<Balance>,
    /// Zero if the bucket has room now, and `None` if the packet is larger than the burst.
    pub seconds_until_room: Option<f64>,
    /// What is left of this rule's ban on the key.
    pub seconds_banned: Option<f64>,
}

impl MetRule {
    /// Why this limit turns the packet away, if it does.
    pub fn refusal(&self) -> Option<Cause> {
        let dry = (self.seconds_until_room != Some(0.0)).then_some(Cause::Limited);
        self.seconds_banned.map(|_| Cause::Banned).or(dry)
    }

    fn room(&self) -> String {
        match (self.seconds_banned, self.seconds_until_room) {
            (Some(seconds), _) => format!("banned for {}", roughly(seconds)),
            (_, None) => "never".into(),
            (_, Some(0.0)) => "now".into(),
            (_, Some(seconds @ ..1.0)) => format!("in {}ms", (seconds * 1e3).ceil()),
            (_, Some(seconds)) => format!("in {}", roughly(seconds)),
        }
    }
}

impl RuleState {
    fn words(self) -> &'static str {
        match self {
            Self::Enforced => "enforced",
            Self::Shadow => "in shadow",
            Self::Disabled => "disabled",
            Self::Unconfirmed => "past its time to be confirmed",
        }
    }
}

impl Explanation {
    fn why(&self) -> String {
        let rule = self.rules.iter().find(|rule| Some(&rule.name) == self.rule.as_ref());
        let why = match (self.reason, &self.rule) {
            (Cause::Allowed, Some(rule)) => format!("\"{rule}\" allows it"),
            (Cause::Denied, Some(rule)) => format!("\"{rule}\" denies it"),
            (Cause::Limited, Some(rule)) => format!("\"{rule}\" has no room for it"),
            (Cause::Challenged, Some(rule)) => {
                format!("\"{rule}\" has no room for it, and answers it with a SYN cookie")
            }
            (Cause::Rejected, Some(rule)) => {
                format!("\"{rule}\" refuses it, and answers it with a reset or an ICMP error")
            }
            (Cause::Redirected, Some(rule)) => {
                format!("\"{rule}\" refuses it, and sends it out of another interface")
            }
            (Cause::Marked, Some(rule)) => format!("\"{rule}\" has no room for it, and marks it"),
            (Cause::WouldMark, Some(rule)) => format!("\"{rule}\" would mark it"),
            (Cause::Banned, Some(rule)) => format!("\"{rule}\" has banned its source"),
            (Cause::Banned, None) => "its source is banned".into(),
            _ if self.rules.is_empty() => "it meets no rule".into(),
            _ => "every limit that it meets has room".into(),
        };
        let spared = self.verdict == Fate::WouldDrop || self.reason == Cause::WouldMark;
        match (spared, self.off, rule) {
            (true, Some(off), _) => format!("{why}, but the policy is {}", off.words()),
            (true, _, Some(rule)) => format!("{why}, but is {}", rule.state.words()),
            _ => why,
        }
    }
}

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "Packet: {}\n", self.packet)?;
        if let Some(known) = self.known {
            writeln!(f, "Its source is {}a known client\n", if known { "" } else { "not " })?;
        }
        if !self.rules.is_empty() {
            let mut table = Table::new(&["RULE", "KIND", "KEY", ">BALANCE", "ROOM"]);
            for rule in &self.rules {
                let kind = match rule.state {
                    RuleState::Enforced => rule.role.name().into(),
                    state => format!("{}, {}", rule.role.name(), state.words()),
                };
                let bucket = rule.bucket.iter();
                let bucket = bucket.flat_map(|it| [it.key.to_string(), it.amount(), rule.room()]);
                table.row([rule.name.to_string(), kind].into_iter().chain(bucket));
            }
            writeln!(f, "{table}")?;
        }
        if !self.bans.is_empty() {
            writeln!(f, "{}", BanList { bans: self.bans.clone() })?;
        }
        let verdict = if self.verdict == Fate::Drop { "Dropped" } else { "Passes" };
        writeln!(f, "{verdict}: {}", self.why())?;
        if self.packet.is_neighbour_discovery() {
            writeln!(f, "From the link itself, with hop limit 255, it always passes")?;
        }
        if self.packet.is_mld_query() {
            writeln!(
                f,
                "From a link-local address to a group, with hop limit 1, it always passes"
            )?;
        }
        Ok(())
    }
}
