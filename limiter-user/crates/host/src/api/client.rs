//! The command line's end of the control socket.

use std::{
    fmt,
    io::{self, ErrorKind, Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr};
use serde::de::DeserializeOwned;

use super::{Answer, Request, STOPPING};

/// A connection to a daemon, for one request.
pub struct Client {
    /// `None` if the daemon's queue of connections is full.
    stream: Option<UnixStream>,
    /// As much of the answer as has arrived.
    reply: Vec<u8>,
}

/// Why a request got no answer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unanswered {
    /// The daemon has not acted on the request and never will, so it is safe to send it again.
    NotTaken,
    /// The daemon is busy, hung or dead. It may have acted on the request, or may yet do so.
    Silent,
}

impl fmt::Display for Unanswered {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotTaken => "the daemon did not answer, and nothing was changed; try again",
            Self::Silent => "the daemon did not answer; `limiter status` shows what is in force",
        })
    }
}

impl std::error::Error for Unanswered {}

impl Client {
    /// Returns `None` if no daemon is listening.
    pub fn connect(socket: &Path) -> Result<Option<Self>> {
        let stream = match connect_without_waiting(socket) {
            Ok(stream) => Some(stream),
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock => None,
                ErrorKind::NotFound | ErrorKind::ConnectionRefused => return Ok(None),
                ErrorKind::PermissionDenied => bail!(
                    "cannot reach {}: run this with sudo, or join the daemon's --group",
                    socket.display()
                ),
                _ => return Err(error).context(format!("cannot reach {}", socket.display())),
            },
        };
        Ok(Some(Self { stream, reply: Vec::new() }))
    }

    /// Sends a request and waits for its answer.
    pub fn ask<T: DeserializeOwned>(mut self, request: &Request, timeout: Duration) -> Result<T> {
        self.send(request, timeout)?;
        self.receive(timeout)
    }

    pub fn send(&mut self, request: &Request, timeout: Duration) -> Result<()> {
        let stream = self.stream.as_mut().ok_or(Unanswered::NotTaken)?;
        stream.set_write_timeout(Some(timeout))?;
        // A daemon that refuses a request stops reading it, and its reason can still be received.
        let _ = stream.write_all(&request.to_line()?);
        Ok(())
    }

    /// Waits for the answer. After [`Unanswered::Silent`] this may be called again.
    pub fn receive<T: DeserializeOwned>(&mut self, timeout: Duration) -> Result<T> {
        let stream = self.stream.as_mut().ok_or(Unanswered::NotTaken)?;
        stream.set_read_timeout(Some(timeout))?;
        // Linux resets a Unix socket only if its peer has closed it with data still unread.
        let read = stream.read_to_end(&mut self.reply);
        let was_unread = read.is_err_and(|error| error.kind() == ErrorKind::ConnectionReset);
        match serde_json::from_slice::<Answer>(&self.reply) {
            Ok(Ok(report)) => serde_json::from_value(report)
                .context("the daemon is of another version; restart it"),
            Ok(Err(message)) if message == STOPPING => bail!(Unanswered::NotTaken),
            Ok(Err(message)) => bail!(message),
            Err(_) if was_unread => bail!(Unanswered::NotTaken),
            Err(_) => bail!(Unanswered::Silent),
        }
    }
}

/// [`UnixStream::connect`] would wait for ever for room in the queue of a hung daemon.
fn connect_without_waiting(path: &Path) -> io::Result<UnixStream> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let fd = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(fd.as_raw_fd(), &UnixAddr::new(path)?)?;
    let stream = UnixStream::from(fd);
    stream.set_nonblocking(false).map(|()| stream)
}
