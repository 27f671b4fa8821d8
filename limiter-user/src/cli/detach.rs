//! `limiter detach`

use std::fmt;

use anyhow::{Context, Result};
use serde::Serialize;

use super::{Home, Output};
use crate::{
    api::{Client, Request},
    kernel::require_privilege,
};

#[derive(Serialize)]
struct Detached {
    interfaces: Vec<String>,
}

impl fmt::Display for Detached {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.interfaces.is_empty() {
            true => writeln!(f, "Nothing was attached"),
            false => writeln!(f, "Detached from {}", self.interfaces.join(", ")),
        }
    }
}

pub fn run(home: &Home, output: Output) -> Result<()> {
    require_privilege()?;
    let pins = home.pins();
    let interfaces = match Client::connect(&home.socket)? {
        Some(daemon) => daemon.ask(&Request::Detach)?,
        None if pins.is_empty()? => Vec::new(),
        None => {
            let _claim = pins
                .claim()?
                .context("a daemon is using these pins; name its socket with --socket")?;
            pins.remove()?
        }
    };
    output.print(&Detached { interfaces })
}
