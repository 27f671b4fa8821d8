//! The command line's end of the control socket.

use std::{
    fmt,
    io::{self, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::de::DeserializeOwned;

use super::{Answer, Request};

/// Without a stream if the daemon has stopped taking calls, and its queue of them is full.
pub struct Client(Option<UnixStream>);

/// The daemon took the call, and then died or hung.
#[derive(Debug)]
pub struct Unanswered;

impl fmt::Display for Unanswered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the daemon did not answer; `limiter status` shows what is in force")
    }
}

impl std::error::Error for Unanswered {}

impl Client {
    /// `None` if no daemon is listening.
    pub fn connect(socket: &Path) -> Result<Option<Self>> {
        match connect_at_once(socket) {
            Ok(stream) => Ok(Some(Self(Some(stream)))),
            Err(error) => match error.kind() {
                io::ErrorKind::WouldBlock => Ok(Some(Self(None))),
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(None),
                io::ErrorKind::PermissionDenied => bail!(
                    "cannot reach {}: run this with sudo, or join the daemon's --group",
                    socket.display()
                ),
                _ => Err(error).with_context(|| format!("cannot reach {}", socket.display())),
            },
        }
    }

    pub fn ask<T: DeserializeOwned>(self, request: &Request, patience: Duration) -> Result<T> {
        let mut stream = self.0.ok_or(Unanswered)?;
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        stream.set_write_timeout(Some(patience))?;
        stream.set_read_timeout(Some(patience))?;
        // A daemon that refuses a request stops reading it, and its reason is still there to read.
        let mut reply = Vec::new();
        let _ = (stream.write_all(&line), stream.read_to_end(&mut reply));
        let answer: Answer = serde_json::from_slice(&reply).map_err(|_| Unanswered)?;
        serde_json::from_value(answer.map_err(|message| anyhow!(message))?)
            .context("the daemon is of another version; restart it")
    }
}

/// [`UnixStream::connect`] would wait for ever for room in a hung daemon's queue.
fn connect_at_once(path: &Path) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let fd = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
    let stream = UnixStream::from(fd);
    stream.set_nonblocking(false).map(|()| stream)
}
