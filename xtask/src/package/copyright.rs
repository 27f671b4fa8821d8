//! Collects the licence notices of everything that is linked into the binary.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::Arch;
use crate::shell::{Run, cargo, top};

const PREFACE: &str = "\
The binary is linked with Rust's standard library (MIT OR Apache-2.0), with the GNU C Library
(LGPL-2.1-or-later, https://www.gnu.org/software/libc/), and with these crates. `cargo xtask package`
in limiter's source links it anew with another C library.";

pub fn notices(arch: Arch) -> Result<String> {
    let linked =
        cargo("tree --locked --package limiter-user --edges normal,no-proc-macro --prefix none")
            .args(["--target", &arch.triple()])
            .read()?;
    let linked: BTreeSet<_> = linked.lines().map(|line| line.trim_end_matches(" (*)")).collect();
    let metadata = cargo("metadata --locked --format-version 1 --filter-platform")
        .arg(arch.triple())
        .read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;

    let mut notices = format!("{}\n{PREFACE}\n\n", fs::read_to_string(top().join("LICENSE"))?);
    let mut users_by_text = BTreeMap::<String, Vec<&str>>::new();
    for package in metadata["packages"].as_array().context("cargo lists no packages")? {
        let field = |name| package[name].as_str().unwrap_or_default();
        let title = format!("{} v{}", field("name"), field("version"));
        if linked.contains(title.as_str()) {
            notices += &format!("{title}: {}\n", field("license"));
            for text in licence_texts(Path::new(field("manifest_path"))) {
                users_by_text.entry(text).or_default().push(field("name"));
            }
        }
    }
    for (text, users) in users_by_text {
        notices += &format!("\n--- {} ---\n\n{text}\n", users.join(", "));
    }
    Ok(notices)
}

/// Reads the licence files beside a crate's manifest.
fn licence_texts(manifest: &Path) -> impl Iterator<Item = String> {
    let is_licence = |file: &fs::DirEntry| {
        let name = file.file_name().to_string_lossy().to_uppercase();
        ["LICENSE", "LICENCE", "COPYING", "NOTICE"].iter().any(|start| name.starts_with(start))
    };
    let files = fs::read_dir(manifest.with_file_name("")).into_iter().flatten().flatten();
    files
        .filter(is_licence)
        .filter_map(|file| Some(fs::read_to_string(file.path()).ok()?.trim().into()))
}
