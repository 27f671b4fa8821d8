//! The state directory: what must outlast a reboot.
//!
//! Files are replaced whole, by a rename, so a full disk or a crash leaves the old one. Each says
//! its version.

mod audit;
mod bans;
mod fleet;
mod history;
mod quotas;
mod unconfirmed;

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use anyhow::{Context, Result, ensure};
pub use history::{History, pack, unpack};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
pub use unconfirmed::{Digests, Unconfirmed};

pub const VERSION: u32 = 1;

#[derive(Clone, Debug)]
pub struct Store {
    directory: PathBuf,
    failed: Arc<AtomicBool>,
}

impl Store {
    pub fn at(directory: impl Into<PathBuf>) -> Self {
        Self { directory: directory.into(), failed: Arc::default() }
    }

    /// Whether a file could not be replaced since this was last asked.
    pub fn take_failure(&self) -> bool {
        self.failed.swap(false, Relaxed)
    }

    fn create(&self) -> io::Result<()> {
        fs::DirBuilder::new().recursive(true).mode(0o750).create(&self.directory)
    }

    /// Keeps other daemons out until the file is dropped. `None` where the directory cannot be
    /// made, as on a full disk: limiting must start all the same.
    pub fn claim(&self) -> Result<Option<File>> {
        let Ok(lock) = self.create().and_then(|()| File::open(&self.directory)) else {
            return Ok(None);
        };
        ensure!(
            lock.try_lock().is_ok(),
            "another daemon is using {}; give this one a --state-dir of its own",
            self.directory.display()
        );
        Ok(Some(lock))
    }

    /// `None` if the file is not there.
    pub fn read<T>(&self, name: &str, parse: impl FnOnce(&[u8]) -> Result<T>) -> Result<Option<T>> {
        let path = self.directory.join(name);
        match fs::read(&path) {
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::NotFound | io::ErrorKind::NotADirectory
                ) =>
            {
                Ok(None)
            }
            bytes => (bytes.map_err(Into::into).and_then(|bytes| parse(&bytes)).map(Some))
                .with_context(|| {
                    format!("cannot read {}; move it aside to go on without it", path.display())
                }),
        }
    }

    pub fn replace(
        &self,
        name: &str,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let (path, draft) =
            (self.directory.join(name), self.directory.join(format!("{name}.draft")));
        let replace = || {
            self.create()?;
            let mut file = BufWriter::new(File::create(&draft)?);
            write(&mut file)?;
            file.into_inner()?.sync_all()?;
            fs::rename(&draft, &path)?;
            File::open(path.parent().unwrap_or(Path::new(".")))?.sync_all()
        };
        replace()
            .inspect_err(|_| {
                self.failed.store(true, Relaxed);
                let _ = fs::remove_file(&draft);
            })
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

/// A struct as JSON, with the format's version in the field `version`.
pub fn encode(value: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u32,
        #[serde(flatten)]
        value: T,
    }
    serde_json::to_vec(&Versioned { version: VERSION, value }).expect("a struct is valid JSON")
}

/// Reads JSON, once sure that it is of the version that we know.
pub fn versioned<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let Versioned { version } = serde_json::from_slice(json)?;
    ensure!(
        version == VERSION,
        "it is of version {version}, and this limiter reads version {VERSION}"
    );
    Ok(serde_json::from_slice(json)?)
}
