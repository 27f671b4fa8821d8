//! Saves packets from a replay. The file is renamed into place only once it is complete, so a
//! failure leaves an existing file intact.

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
    /// The destination, with symbolic links resolved.
    path: PathBuf,
    /// The file that is at the destination now.
    existing: Option<Metadata>,
    /// `None` for a pipe or a device, which is written directly.
    temporary: Option<TempPath>,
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

        let (file, path, temporary) = if existing.as_ref().is_some_and(|it| !it.is_file()) {
            (File::options().write(true).open(given)?, given.into(), None)
        } else {
            let path = resolve(given)?;
            // Captures hold other people's traffic: a private file stays private.
            let mode = existing.as_ref().map_or(0o666, |it| it.mode() & 0o777);
            let (file, temporary) = tempfile::Builder::new()
                .prefix(".limiter-")
                .permissions(Permissions::from_mode(mode))
                .tempfile_in(path.parent().unwrap_or(&path))?
                .into_parts();
            (file, path, Some(temporary))
        };
        let output = BufWriter::with_capacity(1 << 17, file);
        let classic = given.extension().is_some_and(|extension| extension == "pcap");
        let writer = if classic { Writer::pcap(output) } else { Writer::new(output) }?;
        Ok(Self { writer, path, existing, temporary })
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
        let Self { writer, path, temporary, .. } = self;
        writer.finish().with_context(|| failure(&path))?;
        temporary
            .map_or(Ok(()), |temporary| temporary.persist(&path))
            .with_context(|| failure(&path))
    }
}

fn failure(path: &Path) -> String {
    format!("cannot write {}", printable(&path.to_string_lossy()))
}

/// Returns whether two files are the same. `/dev/null` never is, since any number can write it.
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
