//! Keeps the certificate authority's key, and a subdirectory for each credential, in one directory.
//!
//! Certificates do not expire, since no host's wall clock is trusted. They are revoked in the
//! store.

use std::{
    fs::{self, OpenOptions},
    io::Write,
    os::unix::fs::{DirBuilderExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType,
    ExtendedKeyUsagePurpose::{ClientAuth, ServerAuth},
    IsCa, Issuer, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
};

use super::{Holder, Role, member, roles::ROOT};
use crate::{
    Endpoint,
    access::{AUTHORITY, CERTIFICATE, KEY, read_pem},
};

const CA_DIRECTORY: &str = "authority";
const CA_KEY: &str = "ca.key";
/// The file that holds a credential's common name.
const USER: &str = "user";

pub struct Authority {
    directory: PathBuf,
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Opens the authority in `directory`, or makes one there.
    pub fn open_or_create(directory: &Path) -> Result<Self> {
        if !directory.join(CA_DIRECTORY).exists() {
            let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
            let certificate = ca_parameters().self_signed(&key)?.pem();
            write(
                &directory.join(CA_DIRECTORY),
                &[(AUTHORITY, &certificate), (CA_KEY, &key.serialize_pem())],
            )?;
        }
        let authority = Self::open(directory)?;
        if !authority.root().exists() {
            authority.certify(&authority.root(), client(ROOT), &[])?;
        }
        Ok(authority)
    }

    pub fn open(directory: &Path) -> Result<Self> {
        let [certificate, key] =
            [AUTHORITY, CA_KEY].map(|name| directory.join(CA_DIRECTORY).join(name));
        let issuer = KeyPair::from_pem(&read_pem(&key)?)
            .map(|key| Issuer::new(ca_parameters(), key))
            .map_err(|_| anyhow!("{} holds no key; restore it from a backup", key.display()))?;
        Ok(Self { directory: directory.into(), certificate: read_pem(&certificate)?, issuer })
    }

    /// Returns the directory of the credential that may change users and roles.
    pub fn root(&self) -> PathBuf {
        self.directory.join(ROOT)
    }

    /// Gives each member that has none a certificate and settings. Returns their directories.
    pub fn certify_members(&self, members: &[Endpoint]) -> Result<Vec<PathBuf>> {
        let certify = |member: &Endpoint| {
            ensure!(
                member.port < u16::MAX,
                "the peer port is the one after the port in {member}, which has none after it; use a lower port"
            );
            let directory = self.directory.join("members").join(member::name(member));
            if !directory.exists() {
                let mut parameters =
                    named(member::NAME, CertificateParams::new([member.host.clone()])?);
                parameters.extended_key_usages = vec![ServerAuth, ClientAuth];
                let settings = member::settings(member, members);
                self.certify(&directory, parameters, &[(member::SETTINGS, &settings)])?;
            }
            Ok(directory)
        };
        members.iter().map(certify).collect()
    }

    pub(crate) fn directory_of(&self, holder: &Holder) -> PathBuf {
        self.directory_for(holder.role).join(holder.name.as_str())
    }

    fn directory_for(&self, role: Role) -> PathBuf {
        self.directory.join(format!("{}s", role.name()))
    }

    /// Returns everybody who has a credential in this directory.
    pub fn holders(&self) -> Vec<Holder> {
        let holders = Role::ALL.into_iter().flat_map(|role| {
            let entries = fs::read_dir(self.directory_for(role)).into_iter().flatten().flatten();
            let entries = entries.filter(|entry| entry.path().join(USER).is_file());
            entries.filter_map(move |entry| {
                Some(Holder { role, name: entry.file_name().to_str()?.parse().ok()? })
            })
        });
        holders.collect()
    }

    /// Returns the user name of the holder's credential, and whether the credential had to be made.
    pub(super) fn credential(&self, holder: &Holder) -> Result<(String, bool)> {
        let directory = self.directory_of(holder);
        if directory.exists() {
            let user = fs::read_to_string(directory.join(USER)).unwrap_or_default();
            ensure!(
                holder.owns(&user),
                "{} is not the credential of {holder}; move it aside",
                directory.display()
            );
            return Ok((user.trim().into(), false));
        }
        let user = holder.new_user();
        self.certify(&directory, client(&user), &[(USER, &format!("{user}\n"))])?;
        Ok((user, true))
    }

    /// Deletes the holder's credential. Returns false if there was none.
    pub(super) fn discard(&self, holder: &Holder) -> Result<bool> {
        let directory = self.directory_of(holder);
        let found = directory.join(USER).is_file();
        if found {
            fs::remove_dir_all(&directory)
                .with_context(|| format!("cannot remove {}", directory.display()))?;
        }
        Ok(found)
    }

    fn certify(
        &self,
        directory: &Path,
        parameters: CertificateParams,
        more: &[(&str, &str)],
    ) -> Result<()> {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
        let certificate = parameters.signed_by(&key, &self.issuer)?.pem();
        let key = key.serialize_pem();
        let files = [(AUTHORITY, &*self.certificate), (CERTIFICATE, &certificate), (KEY, &key)];
        write(directory, &[&files, more].concat())
    }
}

fn named(name: &str, mut parameters: CertificateParams) -> CertificateParams {
    parameters.distinguished_name = DistinguishedName::new();
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    parameters.use_authority_key_identifier_extension = true;
    parameters
}

fn ca_parameters() -> CertificateParams {
    let mut parameters = named("limiter fleet authority", CertificateParams::default());
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters
}

fn client(user: &str) -> CertificateParams {
    let mut parameters = named(user, CertificateParams::default());
    parameters.extended_key_usages = vec![ClientAuth];
    parameters
}

/// Creates `directory` atomically, readable by its owner alone.
fn write(directory: &Path, files: &[(&str, &str)]) -> Result<()> {
    let write = || {
        let parent = directory.parent().context("it has no parent")?;
        fs::DirBuilder::new().recursive(true).mode(0o700).create(parent)?;
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        let draft = tempfile::Builder::new().permissions(private).tempdir_in(parent)?;
        for (name, text) in files {
            let path = draft.path().join(name);
            let mut file =
                OpenOptions::new().write(true).create_new(true).mode(0o600).open(path)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
        }
        fs::rename(&draft, directory)?;
        anyhow::Ok(fs::File::open(parent)?.sync_all()?)
    };
    write().with_context(|| format!("cannot write {}", directory.display()))
}
