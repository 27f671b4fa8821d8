//! Every policy that the documentation shows is one that `check` accepts.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use limiter_lab::output_of;
use limiter_tests::daemon::binary;
use tempfile::TempDir;

#[test]
fn every_policy_in_the_docs_passes_check() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let mut checked = 0;
    for page in [root.join("README.md"), root.join("docs")].iter().flat_map(|path| pages(path)) {
        for (line, policy) in blocks(&fs::read_to_string(&page).unwrap(), "toml") {
            if let Err(complaint) = check(&policy) {
                panic!("the policy at {}:{line} is wrong: {complaint}", page.display());
            }
            checked += 1;
        }
    }
    assert!(checked > 0, "neither README.md nor docs/ shows a policy");
}

fn pages(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| pages(&entry.unwrap().path())).collect(),
        Err(_) if path.is_file() && path.extension() == Some("md".as_ref()) => vec![path.into()],
        Err(_) => Vec::new(),
    }
}

/// Returns each fenced block in `language`, with the line that it opens on.
pub(crate) fn blocks(page: &str, language: &str) -> Vec<(usize, String)> {
    let mut lines = (1..).zip(page.lines().map(str::trim_start));
    let mut blocks = Vec::new();
    while let Some((start, _)) = lines.find(|(_, line)| line.strip_prefix("```") == Some(language))
    {
        let body = lines.by_ref().map(|(_, line)| line).take_while(|line| !line.starts_with("```"));
        blocks.push((start, body.flat_map(|line| [line, "\n"]).collect()));
    }
    blocks
}

/// Checks `policy` in a directory that has the address lists it names.
fn check(policy: &str) -> anyhow::Result<String> {
    let directory = TempDir::new()?;
    for list in policy.split("file = \"").skip(1).filter_map(|rest| rest.split('"').next()) {
        assert!(Path::new(list).is_relative() && !list.contains(".."), "{list} is out of reach");
        let list = directory.path().join(list);
        fs::create_dir_all(list.parent().unwrap())?;
        fs::write(list, "203.0.113.0/24\n2001:db8:bad::/48\n")?;
    }
    fs::write(directory.path().join("policy.toml"), policy)?;
    output_of(Command::new(binary()).args(["check", "policy.toml"]).current_dir(&directory))
}
