//! Public data, which is kept beside the repository and not in it.

use std::{
    fs,
    io::{Write, stderr},
    path::{Path, PathBuf},
};

/// Captures from other projects' test suites. Without them it says so, and gives `None`.
pub fn captures() -> Option<Vec<PathBuf>> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/data/captures");
    let Ok(files) = fs::read_dir(&folder) else {
        // Written past the harness, which would swallow `eprintln!`.
        let _ = writeln!(stderr(), "not tested: {} is absent", folder.display());
        return None;
    };
    Some(files.map(|file| file.unwrap().path()).collect())
}
