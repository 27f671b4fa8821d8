//! What hosts say of themselves. Any of them may lie, so it is bounded, and only ever shown.

use std::collections::BTreeMap;

use anyhow::Result;
use limiter_policy::text::shortened;
use serde::{Deserialize, Serialize};

use super::{Entries, Etcd, Name, decode, keys};

const LARGEST: usize = 32 << 10;
const MOST_PROBLEMS: usize = 4;
const LONGEST_PROBLEM: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Account {
    /// The last of the fleet's versions that it has loaded.
    pub policy: Option<u64>,
    /// That version's origin.
    pub origin: Option<u32>,
    /// A version that it cannot load.
    pub refused: Option<u64>,
    /// Whether a local `reload` has replaced the fleet's version.
    pub overridden: bool,
    pub disabled: bool,
    pub shadow: bool,
    pub cohorts: Vec<Name>,
    pub problems: Vec<String>,
}

impl Account {
    pub fn bounded(mut self) -> Self {
        self.problems.truncate(MOST_PROBLEMS);
        for problem in &mut self.problems {
            *problem = shortened(problem, LONGEST_PROBLEM).into_owned();
        }
        self
    }
}

pub struct Host {
    pub account: Account,
    /// Whether its daemon has been in touch in the last seconds.
    pub present: bool,
}

pub async fn read(etcd: &Etcd) -> Result<BTreeMap<Name, Host>> {
    let (accounts, present) = tokio::try_join!(etcd.list(keys::HOSTS), etcd.list(keys::PRESENT))?;
    Ok(gather(&accounts.0, &present.0))
}

fn gather(accounts: &Entries, present: &Entries) -> BTreeMap<Name, Host> {
    let hosts = accounts.iter().filter_map(|(name, entry)| {
        let account = (entry.value.len() <= LARGEST).then(|| decode::<Account>(&entry.value).ok());
        let account = account.flatten().map(Account::bounded).unwrap_or_else(|| Account {
            problems: vec!["what it says of itself cannot be read".into()],
            ..Account::default()
        });
        Some((name.parse().ok()?, Host { account, present: present.contains_key(name) }))
    });
    hosts.collect()
}
