//! Who asks for a change.

use std::fs;

use nix::unistd::{Uid, User};
use serde::{Deserialize, Serialize};

/// As the caller tells it. Only root's word is taken.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Caller {
    /// `root`, or `alice (as root)`.
    pub name: String,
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
        }
    }

    /// For what the daemon does unasked, or on a signal.
    pub fn named(name: &str) -> Self {
        Self { name: name.into() }
    }
}
