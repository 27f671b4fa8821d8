//! Who may do what: a certificate authority in a directory, and the store's users and roles.
//!
//! etcd takes a client's user from its certificate's common name. Each credential has a user of its
//! own, so deleting that user revokes it, and no later credential brings it back.

mod authority;
mod member;
mod roles;

use anyhow::{Result, ensure};
pub use authority::Authority;
use etcd_client::TxnOp;
use limiter_policy::printable;
pub use member::INSTALLED;
pub use roles::{Holder, Role, secure};

use super::{Etcd, history, keys};
use crate::report::fleet::{Credential, Event};

/// A holder who has a credential in the authority's directory keeps it.
pub async fn issue(etcd: &Etcd, authority: &Authority, holder: &Holder) -> Result<Credential> {
    let (user, new) = authority.credential(holder)?;
    if roles::admit(etcd, holder, &user).await? {
        let event = history::event("issue", format!("Issued a credential to {holder}"), None);
        history::commit(etcd, Vec::new(), Vec::new(), &event).await?;
    }
    let (role, name) = (holder.role.name().into(), holder.name.to_string());
    Ok(Credential { role, name, directory: authority.directory_of(holder), new })
}

pub async fn revoke(etcd: &Etcd, authority: &Authority, holder: &Holder) -> Result<Event> {
    // The files go first, or `setup` could bring back what the store has dropped.
    let had_files = authority.discard(holder)?;
    ensure!(roles::expel(etcd, holder).await? || had_files, "{holder} has no credential");
    let event = history::event("revoke", format!("Revoked the credential of {holder}"), None);
    // etcd lets anybody wind a timer, so the host would stay present.
    let presence = TxnOp::delete(format!("{}{}", keys::PRESENT, holder.name), None);
    let changes = Vec::from_iter((holder.role == Role::Host).then_some(presence));
    history::commit(etcd, Vec::new(), changes, &event).await?;
    Ok(event)
}

/// A warning, if the member in use is of a release that lets a user step outside its role.
pub async fn audit_release(etcd: &Etcd) -> Result<Option<String>> {
    let status = etcd.retry(|mut client| async move { client.status().await }).await?;
    Ok(has_known_holes(status.version()).then(|| {
        format!(
            "etcd {} does not check all transactions against roles (GHSA-rfx7-8w68-q57q, \
             GHSA-x35m-3gp4-4fh5), so a stolen host credential can exceed its role; \
             use 3.4.44, 3.5.30, 3.6.11 or later",
            printable(status.version())
        )
    }))
}

fn has_known_holes(release: &str) -> bool {
    let numbers: Vec<u32> = release.split(['.', '-']).map_while(|part| part.parse().ok()).collect();
    matches!(numbers[..], [3, ..4, ..] | [3, 4, ..44] | [3, 5, ..30] | [3, 6, ..11])
}

#[cfg(test)]
mod tests {
    #[test]
    fn each_line_of_etcd_is_trusted_from_its_mended_release_on() {
        for (holed, mended) in [
            ("3.3.27", "3.7.0"),
            ("3.4.43", "3.4.44"),
            ("3.5.9", "3.5.30"),
            ("3.6.0-rc.1", "3.6.11"),
        ] {
            assert!(super::has_known_holes(holed) && !super::has_known_holes(mended), "{holed}");
        }
    }
}
