//! Answers the control socket. Queries are read beside the keeper, and changes posted to it.

use std::sync::mpsc::Sender;

use anyhow::{Context, Result, bail};
use limiter_host::{
    api::{Answer, NO_INTERFACE, Query, Request},
    live,
};
use serde_json::{Value, to_value};
use tokio::{
    sync::{Mutex, oneshot},
    task::spawn_blocking,
};

use super::{
    keeper::{Job, STOPPING},
    overview::Overview,
};

pub async fn answer(request: Request, overview: Overview, jobs: Sender<Job>) -> Answer {
    handle(request, overview, jobs).await.map_err(|error| format!("{error:#}"))
}

async fn handle(request: Request, overview: Overview, jobs: Sender<Job>) -> Result<Value> {
    match request {
        Request::Query(Query::Status) => {
            Ok(to_value(spawn_blocking(move || overview.status()).await??)?)
        }
        Request::Query(query) => {
            let pins = overview.pins.context(NO_INTERFACE)?;
            // The longest list of bans takes some hundred megabytes to build.
            static LISTING: Mutex<()> = Mutex::const_new(());
            let _turn =
                if matches!(query, Query::Bans) { Some(LISTING.lock().await) } else { None };
            spawn_blocking(move || live::answer(&pins, query, true)).await?
        }
        Request::Change { change, caller, pin_dir } => {
            if let (Some(pins), Some(meant)) = (overview.pins, pin_dir)
                && !pins.are_at(&meant)
            {
                bail!(
                    "the daemon on this socket uses {}, not {}, so nothing was changed; \
                     give the --socket and the --pin-dir of one instance",
                    pins.root().display(),
                    meant.display()
                );
            }
            let (reply, outcome) = oneshot::channel();
            let _ = jobs.send(Job::Change { change, caller, reply: Some(reply) });
            Ok(to_value(outcome.await.ok().context(STOPPING)??)?)
        }
    }
}
