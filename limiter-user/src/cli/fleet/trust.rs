//! Implements `limiter fleet setup`, `issue` and `revoke`.

use std::{
    collections::BTreeSet,
    io::{self, Write},
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use limiter_fleet::{
    Access, Endpoint, Etcd, Name,
    trust::{self, Authority, Holder, Issued, Role},
};
use limiter_policy::parse_duration;

use crate::cli::{Output, output::warn};

#[derive(clap::Args)]
pub(crate) struct Setup {
    #[command(flatten)]
    trust: Trust,
    /// How long to wait for the store to be started
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = parse_duration)]
    wait: Duration,
}

#[derive(clap::Args)]
pub(crate) struct Trust {
    /// Where the authority's key and the credentials are kept
    directory: PathBuf,
    /// Hosts, by the names that they run with
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    host: Vec<Name>,
    /// Allocators, which run `limiter control`
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    allocator: Vec<Name>,
    /// Operators, who push policies and ban
    #[arg(long, value_delimiter = ',', value_name = "NAME")]
    operator: Vec<Name>,
    #[command(flatten)]
    access: Access,
}

impl Setup {
    pub(crate) fn run(self, output: Output) -> Result<()> {
        let Self { trust, wait } = self;
        let members = trust.members()?;
        let authority = Authority::open_or_create(&trust.directory)?;
        let directories = authority.certify_members(&members)?;
        let mut notes = io::stderr();
        let _ = writeln!(
            notes,
            "On each member, copy its directory to {} for the user etcd, install etcd.env as \
             /etc/default/etcd, and start etcd:",
            trust::INSTALLED
        );
        for (member, directory) in members.iter().zip(directories) {
            let _ = writeln!(notes, "  {member}  {}", directory.display());
        }
        let _ = writeln!(notes, "Waiting for the store. It is safe to stop, and to run this again");
        Etcd::session(&trust.access(&authority), async |etcd| {
            let (start, mut told) = (Instant::now(), BTreeSet::new());
            while let Err(error) = trust::secure(&etcd).await {
                if !Etcd::is_unreachable(&error) || start.elapsed() >= wait {
                    return Err(error);
                }
                if told.insert(error.to_string()) {
                    let _ = writeln!(notes, "Still waiting: {error}");
                }
            }
            trust::audit_release(&etcd).await?.into_iter().for_each(warn);
            // Existing credentials are included, so that a store which has been rebuilt accepts
            // them again.
            let holders = trust.holders().into_iter().chain(authority.holders()).collect();
            issue(&etcd, &authority, holders, output).await
        })
    }
}

async fn issue(
    etcd: &Etcd,
    authority: &Authority,
    holders: BTreeSet<Holder>,
    output: Output,
) -> Result<()> {
    let mut credentials = Vec::new();
    for holder in &holders {
        credentials.push(trust::issue(etcd, authority, holder).await?);
    }
    output.print(&Issued { credentials })
}

impl Trust {
    pub(crate) fn issue(self, output: Output) -> Result<()> {
        let (holders, authority) = self.open()?;
        Etcd::session(&self.access(&authority), async |etcd| {
            issue(&etcd, &authority, holders, output).await
        })
    }

    pub(crate) fn revoke(self, output: Output) -> Result<()> {
        let (holders, authority) = self.open()?;
        Etcd::session(&self.access(&authority), async |etcd| {
            for holder in &holders {
                output.print(&trust::revoke(&etcd, &authority, holder).await?)?;
            }
            Ok(())
        })
    }

    fn open(&self) -> Result<(BTreeSet<Holder>, Authority)> {
        let holders = self.holders();
        ensure!(!holders.is_empty(), "name somebody, with --host, --allocator or --operator");
        self.members()?;
        Ok((holders, Authority::open(&self.directory)?))
    }

    fn members(&self) -> Result<Vec<Endpoint>> {
        let members = self.access.endpoints()?;
        ensure!(members[0].tls, "credentials need TLS; write https:// in --fleet");
        Ok(members)
    }

    fn holders(&self) -> BTreeSet<Holder> {
        let named = Role::ALL.into_iter().zip([&self.host, &self.allocator, &self.operator]);
        let holders = named.flat_map(|(role, names)| {
            names.iter().map(move |name| Holder { role, name: name.clone() })
        });
        holders.collect()
    }

    /// Uses the authority's root credential, unless `--credentials` names another.
    fn access(&self, authority: &Authority) -> Access {
        let credentials = self.access.credentials.clone().or_else(|| Some(authority.root()));
        Access { credentials, ..self.access.clone() }
    }
}
