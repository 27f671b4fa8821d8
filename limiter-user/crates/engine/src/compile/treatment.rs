//! Turns each rule's action into what the decision reads after a verdict.

use std::collections::BTreeSet;

use limiter_common::abi::{MAX_REDIRECT_TARGETS, RuleAction};
use limiter_policy::{Action, Rule};

use super::{Manifest, Overreach, Placed, parts::ANSWERS};

pub(super) fn check(rules: &[Rule]) -> Result<(), Overreach> {
    let mut exits = BTreeSet::new();
    for rule in rules {
        exits.extend(rule.action.exit());
        if exits.len() > MAX_REDIRECT_TARGETS {
            return Err(Overreach {
                line: rule.line,
                message: format!(
                    "the policy redirects to more than {MAX_REDIRECT_TARGETS} interfaces"
                ),
                remedy: "let rules share one, each with its own \"redirect-mac\"".into(),
            });
        }
    }
    Ok(())
}

impl Manifest {
    /// The interfaces that it redirects to, in the order of their places in the switches.
    pub fn exits(&self) -> Vec<&str> {
        BTreeSet::from_iter(self.written().filter_map(|rule| rule.action.exit()))
            .into_iter()
            .collect()
    }

    pub fn treatment(&self, rule: &Placed) -> RuleAction {
        let mut treatment = RuleAction::default();
        match &rule.action {
            Action::Drop | Action::Challenge(_) => {}
            Action::Mark(dscp) => treatment.dscp = dscp.0,
            Action::Reject(_) => {
                let part =
                    |name| self.rule(rule.name.part(name).as_str()).expect("it has its parts");
                treatment.action = RuleAction::REJECT;
                treatment.reply_limits = ANSWERS.map(|name| part(name).rule_index() as u16);
            }
            Action::Redirect { interface, mac } => {
                treatment.action = RuleAction::REDIRECT;
                treatment.redirect_target =
                    self.exits().partition_point(|name| name < &interface.as_str()) as u8;
                treatment.rewrite_mac = mac.is_some().into();
                treatment.mac = mac.map_or([0; 6], |mac| mac.0);
            }
        }
        treatment
    }
}
