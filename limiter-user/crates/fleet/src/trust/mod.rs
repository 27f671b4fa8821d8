//! Controls access to the store, with a certificate authority in a directory and with etcd's users
//! and roles.
//!
//! etcd takes a client's user from its certificate's common name. Each credential has a user of its
//! own, so deleting that user revokes it, and no later credential brings it back.

mod authority;
mod member;
mod report;
mod roles;

use anyhow::{Result, ensure};
pub use authority::Authority;
use etcd_client::TxnOp;
use limiter_policy::printable;
pub use member::INSTALLED;
pub use report::{Credential, Issued};
pub use roles::{Holder, Role, secure};

use crate::{
    Etcd,
    history::{self, Event},
    keys,
};

/// Issues a credential. A holder who has one in the authority's directory keeps it.
pub async fn issue(etcd: &Etcd, authority: &Authority, holder: &Holder) -> Result<Credential> {
    let (user, new) = authority.credential(holder)?;
    if roles::add_holder(etcd, holder, &user).await? {
        let event = history::event("issue", format!("Issued a credential to {holder}"), None);
        history::commit(etcd, Vec::new(), Vec::new(), &event).await?;
    }
    let (role, name) = (holder.role.name().into(), holder.name.to_string());
    Ok(Credential { role, name, directory: authority.directory_of(holder), new })
}

pub async fn revoke(etcd: &Etcd, authority: &Authority, holder: &Holder) -> Result<Event> {
    // The files are removed first, since `setup` would otherwise restore the user from them.
    let had_files = authority.discard(holder)?;
    ensure!(roles::remove_holder(etcd, holder).await? || had_files, "{holder} has no credential");
    let event = history::event("revoke", format!("Revoked the credential of {holder}"), None);
    // etcd lets anybody keep a lease alive, so a revoked host could otherwise stay listed as
    // present.
    let presence = TxnOp::delete(format!("{}{}", keys::PRESENT, holder.name), None);
    let changes = Vec::from_iter((holder.role == Role::Host).then_some(presence));
    history::commit(etcd, Vec::new(), changes, &event).await?;
    Ok(event)
}

/// Returns a warning if the member in use is of a release that lets a user exceed its role.
pub async fn audit_release(etcd: &Etcd) -> Result<Option<String>> {
    let status = etcd.retry(|mut client| async move { client.status().await }).await?;
    let holes = permission_holes(status.version());
    Ok((!holes.is_empty()).then(|| {
        format!(
            "etcd {} does not check all {} against roles, so a stolen host credential can exceed \
             its role; use 3.5.33, 3.6.14, 3.7.1 or later",
            printable(status.version()),
            holes.join(" or ")
        )
    }))
}

/// Returns the kinds of request that `release` fails to check, each with its advisories.
fn permission_holes(release: &str) -> Vec<&'static str> {
    let numbers: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    let mut holes = Vec::new();
    if let [3, ..4, ..] | [3, 4, ..44] | [3, 5, ..30] | [3, 6, ..11] = numbers[..] {
        holes.push("transactions (GHSA-rfx7-8w68-q57q, GHSA-x35m-3gp4-4fh5)");
    }
    if let [3, ..5, ..] | [3, 5, ..33] | [3, 6, ..14] | [3, 7, 0] = numbers[..] {
        holes.push("watches (GHSA-xg4h-6gfc-h4m8)");
    }
    holes
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_series_of_etcd_is_trusted_from_the_release_that_fixes_both_holes() {
        for (releases, holes) in [
            (["3.3.27", "3.4.43", "3.5.9", "3.6.0-rc.1"], 2),
            (["3.4.44", "3.5.30", "3.6.11", "3.7.0"], 1),
            (["3.5.33", "3.6.14", "3.7.1", "3.8.0"], 0),
        ] {
            for release in releases {
                assert_eq!(super::permission_holes(release).len(), holes, "{release}");
            }
        }
    }
}
