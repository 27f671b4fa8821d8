//! Adds the allow rule that lets the store's replies reach every host of a fleet. Without it, a
//! deny, a ban, a flood or a closed limit could block the very change that would mend things.

use std::{collections::BTreeSet, net::SocketAddr};

use anyhow::{Result, ensure};
use limiter_engine::compile::Compiled;
use limiter_policy::{Bundle, Policy};
use serde::{Deserialize, Serialize};

use crate::Endpoint;

const RULE: &str = "fleet (store)";
const MOST: usize = 64;

/// The addresses that the store's replies come from.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct StoreAddresses {
    addresses: BTreeSet<SocketAddr>,
}

impl StoreAddresses {
    /// Returns the addresses of the members whose URLs hold an address, and not a name.
    pub fn written(endpoints: &[Endpoint]) -> Self {
        let written = |member: &Endpoint| Some(SocketAddr::new(member.address()?, member.port));
        Self { addresses: endpoints.iter().filter_map(written).collect() }
    }

    /// Returns the addresses of all members whose names resolve now.
    pub async fn look_up(endpoints: &[Endpoint]) -> Self {
        let mut addresses = BTreeSet::new();
        for Endpoint { host, port, .. } in endpoints {
            let found = tokio::net::lookup_host((host.as_str(), *port)).await;
            addresses.extend(found.into_iter().flatten().take(MOST / endpoints.len()));
        }
        Self { addresses }
    }

    /// Adds `found`, and returns true if any address was new. Old addresses stay while there is
    /// room, since a connection may outlast its DNS record, and a name may rotate its addresses.
    pub fn learn(&mut self, found: Self) -> bool {
        let news = !found.addresses.is_subset(&self.addresses);
        if self.addresses.union(&found.addresses).count() > MOST {
            self.addresses.clear();
        }
        self.addresses.extend(found.addresses);
        news
    }

    /// Compiles `policy`, which was read from `bundle`, with the allow rule added.
    pub fn compile(&self, mut policy: Policy, bundle: &Bundle) -> Result<Compiled> {
        // A packet that arrives from outside with a loopback address is forged.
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
        Ok(Compiled::with_bundle(policy, bundle)?)
    }
}
