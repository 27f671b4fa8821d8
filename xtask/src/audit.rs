//! Checks the dependencies for advisories, licences and sources, by `deny.toml`.

use anyhow::{Context, Result};

use crate::shell::{Run, cargo, is_installed};

pub fn run() -> Result<()> {
    if !is_installed("cargo-deny") {
        eprintln!("xtask: installing cargo-deny");
        cargo("install cargo-deny --locked").run()?;
    }
    cargo("deny --workspace --all-features --locked check licenses sources bans").run()?;
    cargo("deny --workspace --all-features --locked check advisories").run().context(
        "the licences and sources are in order, but the advisories are not, or cannot be fetched",
    )
}
