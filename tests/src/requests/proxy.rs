//! nginx, with the snippets in `contrib/nginx` as they are shipped.

use std::{fs, path::Path};

use anyhow::Result;
use limiter_lab::{Namespace, Server};
use tempfile::TempDir;

/// A site that asks the endpoint. It listens on all of its host's addresses.
pub const GUARDED: &str = "127.0.0.1:80";
/// The same site without the snippets.
pub const UNGUARDED: &str = "127.0.0.1:81";
/// The backend of both sites. It answers `/empty` with an empty response.
pub const BACKEND: &str = "127.0.0.1:82";

pub struct Proxy(Server);

impl Proxy {
    /// `failing` is "open" or "closed", and chooses the snippet.
    pub fn start(host: &Namespace, failing: &str) -> Result<Self> {
        let files = TempDir::with_prefix("limiter-proxy-")?;
        let contrib = Path::new(env!("CARGO_MANIFEST_DIR")).join("../contrib/nginx");
        fs::copy(contrib.join("limiter.conf"), files.path().join("limiter.conf"))?;
        fs::copy(contrib.join(format!("fail-{failing}.conf")), files.path().join("failing.conf"))?;
        fs::write(files.path().join("nginx.conf"), include_str!("nginx.conf"))?;
        let mut nginx = host.command("nginx");
        nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(files.path());
        Server::start(&mut nginx, files, "event method").map(Self)
    }

    pub fn log(&self) -> String {
        self.0.daemon.log()
    }
}
