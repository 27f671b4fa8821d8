//! Reads a policy file and the lists that it names from disk, once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::document::MAX_POLICY_BYTES;
use super::list::MAX_LIST_BYTES;
use super::{Error, Mistake, Policy, parse, text};

/// A snapshot that gives the same policy whatever happens to the files afterwards.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bundle {
    pub file_name: String,
    pub text: String,
    /// Each list's bytes, by the name that the policy uses for it.
    pub lists: BTreeMap<String, Vec<u8>>,
}

impl Bundle {
    /// Reads the policy at `path`, and its lists relative to it.
    pub fn read(path: impl AsRef<Path>) -> Result<(Policy, Self), Error> {
        let path = path.as_ref();
        let file_name = path.display().to_string();
        let bytes = read_file(path, MAX_POLICY_BYTES)
            .map_err(|error| Error::in_file(&file_name, unreadable("the policy", &error)))?;
        let text = text::decode(&bytes).into_owned();
        let directory = path.parent().unwrap_or(path);
        let mut lists = BTreeMap::new();
        let policy = parse(&file_name, &text, &mut |name| {
            let bytes = read_file(&directory.join(name), MAX_LIST_BYTES)?;
            lists.insert(name.to_owned(), bytes.clone());
            Ok(bytes)
        })?;
        Ok((policy, Self { file_name, text, lists }))
    }

    pub fn parse(&self) -> Result<Policy, Error> {
        parse(&self.file_name, &self.text, &mut |name| {
            self.lists.get(name).cloned().ok_or_else(|| io::ErrorKind::NotFound.into())
        })
    }
}

pub(crate) fn unreadable(what: &str, error: &io::Error) -> Mistake {
    let remedy = match error.kind() {
        io::ErrorKind::NotFound => "check the path",
        io::ErrorKind::PermissionDenied => "let this user read it",
        io::ErrorKind::FileTooLarge => "check that it is the right file, or make it smaller",
        _ => "save it as a regular file and name that",
    };
    Mistake::new(format!("cannot read {what}: {error}"), remedy)
}

fn read_file(path: &Path, most: usize) -> io::Result<Vec<u8>> {
    let too_large = || {
        io::Error::new(io::ErrorKind::FileTooLarge, format!("it is larger than {} MiB", most >> 20))
    };
    // Check the type first: a pipe or a device can block, never end, or act on being opened.
    let metadata = fs::metadata(path)?;
    if !metadata.is_file() {
        let kind = if metadata.is_dir() { "a directory" } else { "a pipe, a socket or a device" };
        return Err(io::Error::other(format!("it is {kind}")));
    }
    if metadata.len() > most as u64 {
        return Err(too_large());
    }
    // The file may have been replaced or have grown since.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
    let mut bytes = Vec::with_capacity(metadata.len() as usize);
    file.take(most as u64 + 1).read_to_end(&mut bytes)?;
    if bytes.len() > most { Err(too_large()) } else { Ok(bytes) }
}
