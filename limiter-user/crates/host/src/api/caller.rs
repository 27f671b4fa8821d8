//! Identifies the user who asks for a change, for the audit log and the lock-out guard.

use std::{fs, iter};

use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

use crate::guard::Ssh;

/// The caller describes itself. The daemon can trust that, since only root may make changes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    /// For example `root`, or `alice (as root)`.
    pub name: String,
    /// The SSH connection over which the caller is logged in.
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
        // `su` sets no variable that names the original user, but the login uid survives it.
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

    /// Names the cause of a change that no user asked for, such as a signal or a rule.
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), ssh: None }
    }
}

/// Reads `SSH_CONNECTION` from the nearest ancestor that has it, since sudo and `su -` remove it.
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
