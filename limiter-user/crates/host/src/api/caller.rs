//! Who asks for a change.

use std::{fs, iter};

use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

use crate::guard::Ssh;

/// As the caller tells it. Only root's word is taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    /// `root`, or `alice (as root)`.
    pub name: String,
    /// The connection that they are logged in over.
    pub ssh: Option<Ssh>,
}

impl Caller {
    pub fn this_process() -> Self {
        let name_of = |uid: Uid| {
            User::from_uid(uid)
                .ok()
                .flatten()
                .map_or_else(|| format!("uid {uid}"), |user| user.name)
        };
        let acting = name_of(Uid::effective());
        // The login's uid outlasts `su`, which leaves no variable behind.
        let login = fs::read_to_string("/proc/self/loginuid")
            .ok()
            .and_then(|uid| uid.trim().parse().ok())
            .filter(|&uid| uid != u32::MAX);
        let person =
            std::env::var("SUDO_USER").ok().or(login.map(|uid| name_of(Uid::from_raw(uid))));
        Self {
            name: person
                .filter(|person| *person != acting)
                .map_or(acting.clone(), |person| format!("{person} (as {acting})")),
            ssh: ssh_connection(),
        }
    }

    /// For what the daemon does unasked, or on a signal.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ssh: None }
    }
}

/// From the nearest process that has the variable, since sudo and `su -` strip it.
fn ssh_connection() -> Option<Ssh> {
    let parent = |pid: &u32| {
        let status = fs::read(format!("/proc/{pid}/status")).ok()?;
        let status = String::from_utf8_lossy(&status);
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    };
    iter::successors(Some(std::process::id()), parent).find_map(|pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        let mut variables = environment.split(|&byte| byte == 0);
        let value = variables.find_map(|variable| variable.strip_prefix(b"SSH_CONNECTION="))?;
        str::from_utf8(value).ok()?.parse().ok()
    })
}
