//! A capture that a replay writes. It takes its name only when whole, so a failure loses nothing.

use std::{
    fs::{self, File, Metadata, Permissions},
    io::{self, BufWriter},
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use limiter_policy::printable;
use tempfile::TempPath;

use crate::capture::{Record, Writer};

pub struct Saving {
    writer: Writer<BufWriter<File>>,
    /// With every link resolved.
    path: PathBuf,
    /// The file that is there now.
    existing: Option<Metadata>,
    /// A pipe or a device is written directly, and has none.
    draft: Option<TempPath>,
}

impl Saving {
    /// Refuses to replace any of the files to `keep`, under whatever name.
    pub fn create(path: &Path, keep: &[Metadata]) -> Result<Self> {
        Self::open(path, keep).with_context(|| failure(path))
    }

    fn open(given: &Path, keep: &[Metadata]) -> Result<Self> {
        ensure!(given != Path::new("-"), "standard output carries the report; name a file");
        let existing = fs::metadata(given).ok();
        let kept = existing.as_ref().is_some_and(|it| keep.iter().any(|kept| same(it, kept)));
        ensure!(!kept, "this replay is using that file; choose another name");

        let (file, path, draft) = if existing.as_ref().is_some_and(|it| !it.is_file()) {
            (File::options().write(true).open(given)?, given.into(), None)
        } else {
            let path = resolve(given)?;
            // Captures hold other people's traffic: a private file stays private.
            let mode = existing.as_ref().map_or(0o666, |it| it.mode() & 0o777);
            let (file, draft) = tempfile::Builder::new()
                .prefix(".limiter-")
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(path.parent().unwrap_or(&path))?
                .into_parts();
            (file, path, Some(draft))
        };
        let output = BufWriter::with_capacity(1 << 17, file);
        let classic = given.extension().is_some_and(|extension| extension == "pcap");
        let writer = if classic { Writer::pcap(output) } else { Writer::new(output) }?;
        Ok(Self { writer, path, existing, draft })
    }

    pub fn collides_with(&self, other: &Self) -> bool {
        match (&self.existing, &other.existing) {
            (Some(ours), Some(theirs)) => same(ours, theirs),
            _ => self.path == other.path,
        }
    }

    pub(super) fn write(&mut self, record: &Record, comment: &str) -> Result<()> {
        self.writer.write(record, comment).with_context(|| failure(&self.path))
    }

    pub(super) fn finish(self) -> Result<()> {
        let Self { writer, path, draft, .. } = self;
        writer.finish().with_context(|| failure(&path))?;
        draft.map_or(Ok(()), |draft| draft.persist(&path)).with_context(|| failure(&path))
    }
}

fn failure(path: &Path) -> String {
    format!("cannot write {}", printable(&path.to_string_lossy()))
}

/// `/dev/null` can take any number of writers.
fn same(a: &Metadata, b: &Metadata) -> bool {
    let null = fs::metadata("/dev/null").is_ok_and(|null| null.rdev() == a.rdev());
    !null && (a.dev(), a.ino()) == (b.dev(), b.ino())
}

fn resolve(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize().or_else(|missing| {
        let path = std::path::absolute(path)?;
        let (directory, name) = path.parent().zip(path.file_name()).ok_or(missing)?;
        Ok(directory.canonicalize()?.join(name))
    })
}
