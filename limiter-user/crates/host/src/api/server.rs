//! The daemon's end of the control socket.

use std::{
    fs,
    os::unix::fs::{FileTypeExt, PermissionsExt, chown},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::unistd::{Group, Uid};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::{Answer, Client, Query, Request};

/// Room for the most bans at once, and for any query.
const MAX_CHANGE_BYTES: u64 = 8 << 20;
const MAX_QUERY_BYTES: u64 = 64 << 10;
/// For a request to arrive, and again for its answer to be taken.
const PATIENCE: Duration = Duration::from_secs(5);
/// Calls in hand from others than root, who is never turned away.
const MAX_READERS: usize = 64;
/// The longest list that the daemon builds for one of them.
const MAX_READERS_BUCKETS: u32 = 1000;

/// Removes its socket when dropped.
pub struct Server {
    listener: UnixListener,
    path: PathBuf,
}

impl Server {
    pub fn bind(path: &Path, group: Option<&str>) -> Result<Self> {
        let shown = path.display();
        let find = |name: &str| {
            let gid = Group::from_name(name)?.map(|group| group.gid.as_raw()).or(name.parse().ok());
            gid.with_context(|| format!("there is no group named {name:?}; `groupadd` makes one"))
        };
        let group = group.map(find).transpose()?;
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
            chown(path, None, group)?;
            fs::set_permissions(
                path,
                fs::Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }),
            )
            .map(|()| listener)
        };
        Ok(Self {
            listener: bind().with_context(|| format!("cannot listen on {shown}"))?,
            path: path.into(),
        })
    }

    /// Takes calls for ever, each in a task of its own, so that a slow caller stalls nobody.
    pub async fn serve<Reply>(&self, handle: impl Fn(Request) -> Reply + Clone + Send + 'static)
    where
        Reply: Future<Output = Answer> + Send,
    {
        let readers = Arc::new(Semaphore::new(MAX_READERS));
        loop {
            let Ok((mut stream, _)) = self.listener.accept().await else {
                // Out of descriptors: those in hand will time out.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            let trusted = stream
                .peer_cred()
                .is_ok_and(|peer| [0, Uid::effective().as_raw()].contains(&peer.uid()));
            let seat = (!trusted).then(|| readers.clone().try_acquire_owned());
            let handle = handle.clone();
            tokio::spawn(async move {
                let request = match &seat {
                    Some(Err(_)) => Err("the daemon has too many callers; try again".into()),
                    _ => receive(&mut stream, trusted).await,
                };
                let answer = match request {
                    Ok(request) => handle(request).await,
                    Err(refusal) => Err(refusal),
                };
                let line = serde_json::to_vec(&answer).expect("an answer is JSON");
                // It is many times the size of its text, which a slow caller makes us hold.
                drop(answer);
                let _ = timeout(PATIENCE, stream.write_all(&line)).await;
            });
        }
    }
}

async fn receive(stream: &mut UnixStream, trusted: bool) -> Result<Request, String> {
    let most = if trusted { MAX_CHANGE_BYTES } else { MAX_QUERY_BYTES };
    let mut line = Vec::new();
    let read =
        timeout(PATIENCE, BufReader::new(stream.take(most + 1)).read_until(b'\n', &mut line)).await;
    if !matches!(read, Ok(Ok(_))) {
        return Err(format!("the request did not arrive within {PATIENCE:?}"));
    }
    if line.len() as u64 > most {
        return Err(format!("the request is longer than {most} bytes"));
    }
    match serde_json::from_slice(&line) {
        Ok(Request::Change { .. }) if !trusted => {
            Err("only root may change anything: run this with sudo".into())
        }
        Ok(Request::Query(Query::Buckets(asked)))
            if !trusted && asked.limit > MAX_READERS_BUCKETS =>
        {
            Err(format!(
                "only root may list more than {MAX_READERS_BUCKETS} buckets: lower --limit"
            ))
        }
        Ok(request) => Ok(request),
        Err(_) => {
            Err("the daemon does not know this request; if limiter was upgraded, restart it".into())
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}
