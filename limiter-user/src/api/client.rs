//! The command line's end of the control socket.

use std::{
    io::{self, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail};
use serde::de::DeserializeOwned;

use super::{Answer, Request};

pub struct Client(UnixStream);

impl Client {
    /// `None` if no daemon is listening.
    pub fn connect(socket: &Path) -> Result<Option<Self>> {
        match UnixStream::connect(socket) {
            Ok(stream) => Ok(Some(Self(stream))),
            Err(error) => match error.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => Ok(None),
                io::ErrorKind::PermissionDenied => {
                    bail!("cannot reach {}: run this with sudo", socket.display())
                }
                _ => Err(error).with_context(|| format!("cannot reach {}", socket.display())),
            },
        }
    }

    pub fn ask<T: DeserializeOwned>(mut self, request: &Request) -> Result<T> {
        let mut line = serde_json::to_vec(request)?;
        line.push(b'\n');
        self.0.write_all(&line).context("cannot write to the daemon")?;
        let answer: Answer = serde_json::from_reader(BufReader::new(&self.0))
            .context("the daemon stopped before it answered")?;
        Ok(serde_json::from_value(answer.map_err(|message| anyhow!(message))?)?)
    }
}
