//! Reads the store's URLs and the credentials from the command line.

use std::{
    fmt, fs,
    net::IpAddr,
    path::{Path, PathBuf},
    str::FromStr,
};

use anyhow::{Context, Error, Result, bail, ensure};
use etcd_client::{Certificate, Identity, TlsOptions};
use hyper::Uri;
use limiter_policy::text;

const DEFAULT_CREDENTIALS: &str = "/etc/limiter/credentials";
const DEFAULT_PORT: u16 = 2379;

/// A credential's files have the names that Kubernetes and cert-manager use.
pub(super) const AUTHORITY: &str = "ca.crt";
pub(super) const CERTIFICATE: &str = "tls.crt";
pub(super) const KEY: &str = "tls.key";

#[derive(Clone, Debug, clap::Args)]
pub struct Access {
    /// The members of the fleet's etcd, such as https://10.0.0.1:2379,https://10.0.0.2:2379
    // These are parsed later, since clap's error would print a password that it found in one.
    #[arg(long, required = true, value_delimiter = ',', value_name = "URL")]
    pub fleet: Vec<String>,
    /// The directory of ca.crt, tls.crt and tls.key [default for https: /etc/limiter/credentials]
    #[arg(long, requires = "fleet", value_name = "DIR")]
    pub credentials: Option<PathBuf>,
}

impl Access {
    /// Makes `--fleet` optional. Pass it to `mut_arg("fleet", …)` on a command that flattens an
    /// `Option<Access>`.
    pub fn optional(fleet: clap::Arg) -> clap::Arg {
        fleet.required(false)
    }

    /// Parses the URLs. There is at least one, and all have the same scheme.
    pub fn endpoints(&self) -> Result<Vec<Endpoint>> {
        let urls = self.fleet.iter().map(|url| url.trim()).filter(|url| !url.is_empty());
        let endpoints = urls.map(str::parse).collect::<Result<Vec<Endpoint>>>()?;
        let tls = endpoints.first().context("--fleet names no member of the store")?.tls;
        ensure!(
            endpoints.iter().all(|endpoint| endpoint.tls == tls),
            "--fleet mixes http and https; use one for all members"
        );
        Ok(endpoints)
    }

    pub(super) fn tls(&self) -> Result<Option<TlsOptions>> {
        if !self.endpoints()?[0].tls {
            ensure!(self.credentials.is_none(), "--credentials needs https:// in --fleet");
            return Ok(None);
        }
        let directory = self.credentials.as_deref().unwrap_or(Path::new(DEFAULT_CREDENTIALS));
        let read = |name| read_pem(&directory.join(name));
        let authority = Certificate::from_pem(read(AUTHORITY)?);
        let identity = Identity::from_pem(read(CERTIFICATE)?, read(KEY)?);
        Ok(Some(TlsOptions::new().ca_certificate(authority).identity(identity)))
    }
}

/// Reads a PEM file. An error never quotes the file, which may be a private key.
pub(super) fn read_pem(path: &Path) -> Result<String> {
    const LARGEST: u64 = 1 << 20;
    let read = || {
        let metadata = fs::metadata(path)?;
        ensure!(metadata.is_file() && metadata.len() <= LARGEST, "it is not a small regular file");
        let pem = text::decode(&fs::read(path)?).into_owned();
        ensure!(pem.contains("-----BEGIN ") && pem.contains("-----END "), "it is not in PEM form");
        Ok(pem)
    };
    read().with_context(|| {
        format!("cannot read {}, which `limiter fleet setup` or `issue` makes", path.display())
    })
}

/// One member of the store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub tls: bool,
    /// A name, or an address without brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    pub fn address(&self) -> Option<IpAddr> {
        self.host.parse().ok()
    }
}

impl FromStr for Endpoint {
    type Err = Error;

    fn from_str(url: &str) -> Result<Self> {
        ensure!(!url.contains('@'), "--fleet takes no user or password; use --credentials");
        let read = || {
            let uri: Uri = url.parse().ok()?;
            let tls = ["http", "https"].iter().position(|&one| uri.scheme_str() == Some(one))? == 1;
            let host = uri.host()?;
            let port = match uri.authority()?.as_str().strip_prefix(host)? {
                "" => DEFAULT_PORT,
                _ => uri.port_u16().filter(|&port| port != 0)?,
            };
            let host = host.trim_matches(['[', ']']).to_owned();
            (!host.is_empty() && uri.path() == "/" && uri.query().is_none()).then_some(Self {
                tls,
                host,
                port,
            })
        };
        match read() {
            Some(endpoint) => Ok(endpoint),
            None => bail!(
                "--fleet {} is not a member's URL; write one such as https://10.0.0.1:2379",
                text::printable(&text::quoted(url))
            ),
        }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { tls, host, port } = self;
        let scheme = if *tls { "https" } else { "http" };
        match host.contains(':') {
            true => write!(f, "{scheme}://[{host}]:{port}"),
            false => write!(f, "{scheme}://{host}:{port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_etcd_writes_them() {
        let read = |url: &str| url.parse::<Endpoint>().map(|endpoint| endpoint.to_string());
        assert_eq!(read("https://etcd.example/").unwrap(), "https://etcd.example:2379");
        assert_eq!(read("http://[2001:db8::1]:4001").unwrap(), "http://[2001:db8::1]:4001");
        for url in ["", "192.0.2.1:2379", "ftp://a", "http://a:99999", "http://a:0", "http://a/v3"]
        {
            assert!(read(url).is_err(), "{url}");
        }
        assert!(!read("https://root:hunter2@a").unwrap_err().to_string().contains("hunter2"));
    }
}
