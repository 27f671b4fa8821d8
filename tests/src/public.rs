//! Finds public data, which is kept beside the repository and not in it.
//!
//! The build script sets the cfg `public_data` if the data is there, and tests that need the data
//! are ignored without it. After adding the data to a built tree, touch `tests/build.rs`.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// Returns the path of a file or directory under `../shared/data`.
pub fn path(name: &str) -> PathBuf {
    Path::new(env!("PUBLIC_DATA")).join(name)
}

/// Returns the captures that come from other projects' test suites.
pub fn captures() -> Vec<PathBuf> {
    let files = fs::read_dir(path("captures")).expect("../shared/data/captures is readable");
    files.map(|file| file.unwrap().path()).collect()
}
