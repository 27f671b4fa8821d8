//! The daemon's end of the control socket.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    time::timeout,
};

use super::{Answer, Client, Request};

const MAX_REQUEST_BYTES: u64 = 4096;
const PATIENCE: Duration = Duration::from_secs(5);

/// Removes its socket when dropped.
pub struct Server {
    listener: UnixListener,
    path: PathBuf,
}

/// A request, and the way back to whoever made it.
pub struct Call {
    pub request: Request,
    stream: UnixStream,
}

impl Server {
    pub fn bind(path: &Path) -> Result<Self> {
        let shown = path.display();
        ensure!(
            Client::connect(path)?.is_none(),
            "another daemon listens on {shown}; give this one a --socket of its own"
        );
        let bind = || {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
            if fs::symlink_metadata(path).is_ok_and(|stale| stale.file_type().is_socket()) {
                fs::remove_file(path)?;
            }
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o600)).map(|()| listener)
        };
        Ok(Self {
            listener: bind().with_context(|| format!("cannot listen on {shown}"))?,
            path: path.into(),
        })
    }

    pub async fn next(&self) -> Option<Call> {
        let (mut stream, _) = self.listener.accept().await.ok()?;
        let mut line = String::new();
        timeout(
            PATIENCE,
            BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_line(&mut line),
        )
        .await
        .ok()?
        .ok()?;
        Some(Call { request: serde_json::from_str(&line).ok()?, stream })
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

impl Call {
    /// A caller that has left misses nothing.
    pub async fn answer(mut self, answer: Answer) {
        let line = serde_json::to_vec(&answer).expect("an answer is JSON");
        let _ = timeout(PATIENCE, self.stream.write_all(&line)).await;
    }
}
