//! Where an instance keeps its things, and how a command reaches it with or without its daemon.

use std::{
    path::{self, Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use limiter_engine::report::{Changed, Outcome};
use limiter_host::{
    api::{Caller, Change, Client, DEFAULT_SOCKET, NO_INTERFACE, Query, Request, Unanswered},
    kernel::{DEFAULT_PIN_DIR, Pins, require_privilege},
    live::{self, Operator},
    report::Status,
    store::Store,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

/// A reload with the longest lists takes some seconds.
const PATIENCE: Duration = Duration::from_secs(120);
const STATUS_PATIENCE: Duration = Duration::from_secs(5);
const KILL_SWITCH_PATIENCE: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
#[command(next_help_heading = "Common options")]
pub struct Home {
    /// The daemon's control socket
    #[arg(long, global = true, env = "LIMITER_SOCKET", value_name = "PATH", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,
    /// Where maps and programs are pinned, in a BPF file system
    #[arg(long, global = true, env = "LIMITER_PIN_DIR", value_name = "DIR", default_value = DEFAULT_PIN_DIR)]
    pin_dir: PathBuf,
    /// Where state that outlasts a reboot is kept
    #[arg(
        long,
        global = true,
        env = "LIMITER_STATE_DIR",
        value_name = "DIR",
        default_value = "/var/lib/limiter"
    )]
    state_dir: PathBuf,
}

impl Home {
    pub fn pins(&self) -> Pins {
        Pins::at(&self.pin_dir)
    }

    pub fn store(&self) -> Store {
        Store::at(&self.state_dir)
    }

    /// Root reads the pins itself, whatever state the daemon is in. Others ask the daemon.
    pub fn query<T: DeserializeOwned>(&self, query: Query) -> Result<T> {
        match (require_privilege(), Client::connect(&self.socket)) {
            (Ok(()), Ok(Some(daemon))) => Ok(serde_json::from_value(self.read(query, daemon)?)?),
            (Ok(()), _) => Ok(serde_json::from_value(live::answer(&self.pins(), query, false)?)?),
            (Err(lacking), daemon) => daemon?.ok_or(lacking)?.ask(&Request::Query(query), PATIENCE),
        }
    }

    /// Requests are all that the pins say nothing of, and that `daemon` is asked about.
    fn read(&self, query: Query, daemon: Client) -> Result<Value> {
        let wants_status = matches!(query, Query::Status);
        let pinned = live::answer(&self.pins(), query, true);
        if pinned.as_ref().is_ok_and(|answer| !wants_status || answer["requests"].is_null()) {
            return pinned;
        }
        match daemon.ask::<Status>(&Request::Query(Query::Status), STATUS_PATIENCE) {
            Ok(status) if pinned.is_ok() || status.interfaces.is_empty() => {
                ensure!(wants_status, NO_INTERFACE);
                Ok(serde_json::to_value(status)?)
            }
            _ => pinned.map(|mut status| {
                status["requests"].take();
                status
            }),
        }
    }

    /// Through the daemon if there is one, since it makes all changes while it runs.
    pub fn change(&self, change: Change) -> Result<Outcome> {
        let (caller, operator) =
            (Caller::this_process(), Operator { pins: self.pins(), store: self.store() });
        if let Some(daemon) = Client::connect(&self.socket)? {
            let urgent = matches!(change, Change::Disable { .. });
            let named = self.pin_dir != Path::new(DEFAULT_PIN_DIR);
            let pin_dir = named.then(|| path::absolute(&self.pin_dir)).transpose()?;
            let request =
                Request::Change { change: change.clone(), caller: caller.clone(), pin_dir };
            return match daemon.ask(&request, if urgent { KILL_SWITCH_PATIENCE } else { PATIENCE })
            {
                // The kill switch waits for no daemon. One that is only busy repeats it, harmlessly.
                Err(error) if urgent && error.is::<Unanswered>() => operator.apply(change, &caller),
                answer => answer,
            };
        }
        require_privilege()?;
        if operator.pins.is_empty()? {
            return match change {
                Change::Detach => Ok(Changed::Detached { interfaces: Vec::new() }.into()),
                _ => Err(operator
                    .pins
                    .live()
                    .err()
                    .context("limiter is just starting; try again")?),
            };
        }
        let _claim = operator
            .pins
            .claim_soon()?
            .context("a daemon is using these pins; name its socket with --socket")?;
        operator.apply(change, &caller)
    }
}
