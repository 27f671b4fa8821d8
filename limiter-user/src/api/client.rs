//! The command line's end of the control socket.

use std::{
    fmt,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;

use super::{Answer, Request};

pub struct Client(UnixStream);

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
        match UnixStream::connect(socket) {
            Ok(stream) => Ok(Some(Self(stream))),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(None),
                io::ErrorKind::PermissionDenied => bail!(
                    "cannot reach {}: run this with sudo, or join the daemon's --group",
                    socket.display()
                ),
                _ => Err(error).with_context(|| format!("cannot reach {}", socket.display())),
            },
        }
    }

    pub fn ask<T: DeserializeOwned>(mut self, request: &Request, patience: Duration) -> Result<T> {
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        self.0.set_write_timeout(Some(patience))?;
        self.0.set_read_timeout(Some(patience))?;
        // A daemon that refuses a request stops reading it, and its reason is still there to read.
        let mut reply = Vec::new();
        let _ = (self.0.write_all(&line), self.0.read_to_end(&mut reply));
        let answer: Answer = serde_json::from_slice(&reply).map_err(|_| Unanswered)?;
        serde_json::from_value(answer.map_err(|message| anyhow!(message))?)
            .context("the daemon is of another version; restart it")
    }
}
