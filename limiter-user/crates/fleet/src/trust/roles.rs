//! The store's users and roles.

use std::fmt;

use anyhow::Result;
use etcd_client::{Client, Permission, UserAddOptions};

use crate::{Etcd, Name, keys};

/// etcd's own name for the user, and the role, that may change users and roles.
pub const ROOT: &str = "root";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Host,
    Allocator,
    Operator,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Host, Self::Allocator, Self::Operator];

    pub fn name(self) -> &'static str {
        match self {
            Self::Host => "host",
            Self::Allocator => "allocator",
            Self::Operator => "operator",
        }
    }

    fn in_store(self) -> String {
        format!("limiter:{}", self.name())
    }

    /// The prefixes that it reads, and those that it writes.
    fn reach(self) -> [&'static [&'static str]; 2] {
        use keys::{BANS, CONFIG, ELECTION, HISTORY, HOSTS, LEASES, POLICY, REPORTS, SWITCHES};
        match self {
            Self::Host => [&[POLICY, BANS, SWITCHES, CONFIG, LEASES], &[]],
            Self::Allocator => [&[keys::ROOT], &[LEASES, ELECTION]],
            // `fleet forget` removes what a host has left.
            Self::Operator => {
                [&[keys::ROOT], &[POLICY, BANS, SWITCHES, HISTORY, CONFIG, REPORTS, HOSTS]]
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Holder {
    pub role: Role,
    pub name: Name,
}

impl Holder {
    /// The role that reaches a host's own keys. With a colon, it starts its users' names too.
    fn in_store(&self) -> String {
        format!("{}:{}", self.role.in_store(), self.name)
    }

    pub(super) fn new_user(&self) -> String {
        format!("{}:{:08x}", self.in_store(), fastrand::u32(..))
    }

    pub(super) fn owns(&self, user: &str) -> bool {
        user.strip_prefix(&self.in_store()).is_some_and(|rest| rest.starts_with(':'))
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the {} {}", self.role.name(), self.name)
    }
}

/// Makes the roles, and closes the store to all others. It can be run again.
pub async fn secure(etcd: &Etcd) -> Result<()> {
    add_user(etcd, ROOT).await?;
    add_role(etcd, ROOT, Vec::new()).await?;
    grant(etcd, ROOT, ROOT).await?;
    etcd.retry(|mut client| async move { client.auth_enable().await }).await?;
    for role in Role::ALL {
        let [reads, writes] = role.reach();
        let reads = reads.iter().map(|&prefix| Permission::read(prefix));
        let writes = writes.iter().map(|&prefix| Permission::read_write(prefix));
        let permissions = reads.chain(writes).map(Permission::with_prefix);
        add_role(etcd, &role.in_store(), permissions.collect()).await?;
    }
    Ok(())
}

/// False if the user was there already.
pub async fn admit(etcd: &Etcd, holder: &Holder, user: &str) -> Result<bool> {
    let new = add_user(etcd, user).await?;
    grant(etcd, user, &holder.role.in_store()).await?;
    if holder.role == Role::Host {
        let own = [keys::REPORTS, keys::HOSTS, keys::PRESENT]
            .map(|prefix| Permission::read_write(format!("{prefix}{}", holder.name)));
        add_role(etcd, &holder.in_store(), own.into()).await?;
        grant(etcd, user, &holder.in_store()).await?;
    }
    Ok(new)
}

/// False if the holder had no user.
pub async fn expel(etcd: &Etcd, holder: &Holder) -> Result<bool> {
    let all = etcd.retry(|mut client| async move { client.user_list().await }).await?;
    let users = Vec::from_iter(all.users().iter().filter(|user| holder.owns(user)));
    for &user in &users {
        unless(etcd, "not found", |mut client| async move { client.user_delete(user).await })
            .await?;
    }
    let role = &holder.in_store();
    unless(etcd, "not found", |mut client| async move { client.role_delete(role).await }).await?;
    Ok(!users.is_empty())
}

async fn add_user(etcd: &Etcd, user: &str) -> Result<bool> {
    let options = || Some(UserAddOptions::new().with_no_pwd());
    let add = |mut client: Client| async move { client.user_add(user, "", options()).await };
    unless(etcd, "already exists", add).await
}

async fn add_role(etcd: &Etcd, role: &str, permissions: Vec<Permission>) -> Result<()> {
    unless(etcd, "already exists", |mut client| async move { client.role_add(role).await }).await?;
    for permission in &permissions {
        let grant = |mut client: Client| async move {
            client.role_grant_permission(role, permission.clone()).await
        };
        etcd.retry(grant).await?;
    }
    Ok(())
}

async fn grant(etcd: &Etcd, user: &str, role: &str) -> Result<()> {
    etcd.retry(|mut client| async move { client.user_grant_role(user, role).await }).await.map(drop)
}

/// False if the store's complaint ends in `needless`. One status code stands for all such.
async fn unless<T, F>(etcd: &Etcd, needless: &str, request: impl FnMut(Client) -> F) -> Result<bool>
where
    F: Future<Output = Result<T, etcd_client::Error>>,
{
    match etcd.retry(request).await {
        Err(error) if !Etcd::is_unreachable(&error) && error.to_string().ends_with(needless) => {
            Ok(false)
        }
        result => result.map(|_| true),
    }
}
