//! The rule that every host of a fleet adds to its policy, so that no deny, ban, flood or closed
//! limit can keep from it the order that would mend things.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::{Result, ensure};
use limiter_engine::compile::Compiled;
use limiter_policy::{Bundle, Policy};
use serde::{Deserialize, Serialize};

use crate::Endpoint;

const RULE: &str = "fleet (store)";
const MOST: usize = 64;

/// Where the store's answers come from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoreAddresses {
    addresses: BTreeSet<SocketAddr>,
}

impl StoreAddresses {
    /// Of the members that are not given by name.
    pub fn written(endpoints: &[Endpoint]) -> Self {
        let written = |member: &Endpoint| Some(SocketAddr::new(member.address()?, member.port));
        Self { addresses: endpoints.iter().filter_map(written).collect() }
    }

    /// Of the members whose names can be looked up now.
    pub async fn look_up(endpoints: &[Endpoint]) -> Self {
        let mut addresses = BTreeSet::new();
        for Endpoint { host, port, .. } in endpoints {
            let found = tokio::net::lookup_host((host.as_str(), *port)).await;
            addresses.extend(found.into_iter().flatten().take(MOST / endpoints.len()));
        }
        Self { addresses }
    }

    /// Whether any was new. Old ones stay while there is room, since a connection may outlast its
    /// record, and a name may give its addresses in turns.
    pub fn learn(&mut self, found: Self) -> bool {
        let news = !found.addresses.is_subset(&self.addresses);
        if self.addresses.union(&found.addresses).count() > MOST {
            self.addresses.clear();
        }
        self.addresses.extend(found.addresses);
        news
    }

    /// `policy`, which was read from `bundle`, with the rule added.
    pub fn compile(&self, mut policy: Policy, bundle: &Bundle) -> Result<Compiled> {
        // What arrives from outside under a loopback address is forged.
        let remote = || self.addresses.iter().filter(|member| !member.ip().is_loopback());
        let from = Vec::from_iter(remote().map(|member| member.ip().to_string()));
        let ports = Vec::from_iter(remote().map(SocketAddr::port));
        if !from.is_empty() {
            ensure!(
                policy.rules.iter().all(|rule| rule.name.as_str() != RULE),
                "in a fleet, the name \"{RULE}\" is taken; rename that rule"
            );
            // Anybody can forge the store's address, but not one of our connections to it. A forged
            // SYN makes a socket of its own at a listener, so the privileged ports are left out.
            let allow = format!(
                "[[allow]]\nname = {RULE:?}\nprotocol = 'tcp'\nonly = 'replies'\n\
                 port = '1024-65535'\nfrom = {from:?}\nsource-port = {ports:?}"
            );
            policy.rules.splice(..0, allow.parse::<Policy>()?.rules);
        }
        Ok(Compiled::blaming(policy, bundle)?)
    }
}
