//! Reads address lists as they are published, telling the format from the content.

mod json;
mod lines;

use std::collections::HashMap;
use std::io;
use std::path::Path;

use super::address::Entries;
use super::bundle::unreadable;
use super::error::Source;
use super::table::Field;
use super::{Error, Mistake, Nat64, text};

/// The most bytes in all of a policy's list files together.
pub(crate) const MAX_LIST_BYTES: usize = 256 << 20;
/// The most entries in all of a policy's lists together. A list counts each time it is named.
const MAX_ENTRIES: usize = 8_000_000;

/// The lists of one policy, each read once however many rules name it.
pub(crate) struct Lists<'a> {
    /// The policy's NAT64 prefixes, which decide what an entry means as a source.
    pub nat64: &'a Nat64,
    directory: &'a Path,
    load: &'a mut dyn FnMut(&str) -> io::Result<Vec<u8>>,
    by_name: HashMap<String, Entries>,
    bytes: usize,
    entries: usize,
}

impl<'a> Lists<'a> {
    pub fn new(
        policy: &'a str,
        nat64: &'a Nat64,
        load: &'a mut dyn FnMut(&str) -> io::Result<Vec<u8>>,
    ) -> Self {
        let directory = Path::new(policy).parent().unwrap_or(Path::new(""));
        Self { nat64, directory, load, by_name: HashMap::new(), bytes: 0, entries: 0 }
    }

    /// Returns the address list called `name`. If it cannot be loaded, the error points at `mention`.
    pub fn get(&mut self, name: &str, mention: Field<'_>) -> Result<&Entries, Error> {
        if !self.by_name.contains_key(name) {
            let (path, bytes) = self.bytes(name, mention)?;
            self.by_name.insert(name.to_owned(), read(&path, &bytes)?);
        }
        let list = &self.by_name[name];
        self.entries += list.len();
        if self.entries > MAX_ENTRIES {
            return Err(mention.error(too_many_entries()));
        }
        Ok(list)
    }

    /// Returns the path and the contents of a list file, which may hold addresses or keys.
    pub fn bytes(&mut self, name: &str, mention: Field<'_>) -> Result<(String, Vec<u8>), Error> {
        let path = self.directory.join(name).display().to_string();
        let bytes = (self.load)(name)
            .map_err(|error| mention.error(unreadable(&format!("the list {path}"), &error)))?;
        self.bytes += bytes.len();
        if self.bytes > MAX_LIST_BYTES {
            let message = format!("the lists take more than {} MiB", MAX_LIST_BYTES >> 20);
            return Err(mention.error(Mistake::new(message, "use fewer or smaller lists")));
        }
        Ok((path, bytes))
    }
}

fn too_many_entries() -> Mistake {
    Mistake::new(
        format!("the lists hold more than {} million entries", MAX_ENTRIES / 1_000_000),
        "merge neighbouring addresses into prefixes, or name a large list in fewer rules",
    )
}

fn read(name: &str, bytes: &[u8]) -> Result<Entries, Error> {
    const COMPRESSED: [&[u8]; 5] =
        [b"\x1f\x8b", b"PK\x03\x04", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"];
    const FETCH_AGAIN: &str = "its download may have failed: fetch it again";

    let refuse = |message, remedy| Err(Error::in_file(name, Mistake::new(message, remedy)));
    if COMPRESSED.iter().any(|magic| bytes.starts_with(magic)) {
        return refuse("the list is compressed", "unpack it first");
    }
    let text = text::decode(bytes);
    let source = Source { name, text: &text };
    let entries = match text.trim_start().chars().next() {
        Some('<') => return refuse("the list is an HTML or XML page", FETCH_AGAIN),
        Some('[') => {
            return refuse("the list is a JSON array", "put each item on a line: jq -cr '.[]'");
        }
        Some('{') => json::read(source)?,
        _ => lines::read(source)?,
    };
    if entries.len() == 0 {
        return refuse("the list holds no addresses", FETCH_AGAIN);
    }
    Ok(entries)
}
