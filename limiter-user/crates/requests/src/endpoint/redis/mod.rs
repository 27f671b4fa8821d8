//! The connection to Redis or Valkey, through which hosts share their request counts.
//!
//! A request waits for Redis only while it is considered up, and at most for the timeout.

pub mod script;

use std::{fs, path::PathBuf, sync::Mutex, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use limiter_policy::{format_duration, parse_duration, printable, text};
use redis::{
    AsyncConnectionConfig, Client, IntoConnectionInfo, Script, aio::MultiplexedConnection,
};
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::{info, warn};

use crate::{Grant, RuleCheck, lock};

const RECONNECT_EVERY: Duration = Duration::from_millis(250);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// Probes let `status` report a failure even while no request arrives.
const PROBE_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, clap::Args)]
pub struct RedisAccess {
    /// Count request rules with scope = "fleet" here: redis://[USER@]HOST[:PORT][/DB] or unix:///PATH
    #[arg(long, requires = "requests", value_name = "URL")]
    redis: Option<String>,
    /// The file that holds Redis's password
    #[arg(long, requires = "redis", value_name = "FILE")]
    redis_password_file: Option<PathBuf>,
    /// How long a request waits for Redis before its rule's fallback applies
    #[arg(long, default_value = "100ms", value_name = "TIME", value_parser = parse_duration)]
    redis_timeout: Duration,
}

pub(super) struct Redis {
    client: Client,
    timeout: Duration,
    script: Script,
    /// The fleet's hash salt, if this host is the first to use the server.
    salt: String,
    /// `None` while Redis is down.
    connection: Mutex<Option<MultiplexedConnection>>,
    lost: Notify,
}

impl Redis {
    /// Does not connect yet. No error quotes the URL, because it might hold a password.
    pub(super) fn new(access: &RedisAccess, salt: u64) -> Result<Option<Self>> {
        let Some(url) = &access.redis else { return Ok(None) };
        ensure!(
            !url.starts_with("rediss:") && !url.starts_with("valkeys:"),
            "--redis does not speak TLS; reach the server over a private network or a tunnel"
        );
        let Ok(mut place) = url.as_str().into_connection_info() else {
            bail!("--redis is not a URL such as redis://192.0.2.7:6379 or unix:///run/redis.sock");
        };
        ensure!(
            place.redis_settings().password().is_none(),
            "every user can read a password in --redis; put it in a --redis-password-file"
        );
        if let Some(path) = &access.redis_password_file {
            let bytes =
                fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
            let text = text::decode(&bytes);
            let password = text.trim();
            ensure!(!password.is_empty(), "{} holds no password", path.display());
            let settings = place.redis_settings().clone().set_password(password);
            place = place.set_redis_settings(settings);
        }
        Ok(Some(Self {
            client: Client::open(place)?,
            timeout: access.redis_timeout,
            script: Script::new(script::SOURCE),
            salt: format!("{salt:016x}"),
            connection: Mutex::new(None),
            lost: Notify::new(),
        }))
    }

    pub(super) fn is_up(&self) -> bool {
        lock(&self.connection).is_some()
    }

    /// Returns one answer for each check that asks Redis, or none at all if Redis is down.
    pub(super) async fn charge(&self, checks: &[RuleCheck], unix: u64) -> Vec<Grant> {
        let Some(mut connection) = lock(&self.connection).clone() else { return Vec::new() };
        match self.call(&mut connection, &script::encode(checks, unix), self.timeout).await {
            Ok(reply) => script::grants(checks, reply),
            Err(why) => {
                if lock(&self.connection).take().is_some() {
                    self.report(&why);
                    self.lost.notify_one();
                }
                Vec::new()
            }
        }
    }

    async fn call(
        &self,
        connection: &mut MultiplexedConnection,
        checks: &str,
        limit: Duration,
    ) -> Result<script::Reply> {
        let mut call = self.script.key(script::SALT_KEY);
        let reply = timeout(limit, call.arg(&self.salt).arg(checks).invoke_async(connection));
        Ok(reply.await.map_err(|_| anyhow!("no answer in {}", format_duration(limit)))??)
    }

    /// Makes the first connection attempt, which start-up waits for.
    pub(super) async fn connect(&self) {
        if let Err(why) = self.reconnect().await {
            self.report(&why);
        }
    }

    /// Probes the connection, and reconnects whenever it is lost. Never returns.
    pub(super) async fn maintain(&self) {
        loop {
            if self.is_up() {
                if timeout(PROBE_EVERY, self.lost.notified()).await.is_err() {
                    self.charge(&[], 0).await;
                }
            } else {
                sleep(RECONNECT_EVERY).await;
                let _ = self.reconnect().await;
            }
        }
    }

    async fn reconnect(&self) -> Result<()> {
        let config = AsyncConnectionConfig::new().set_response_timeout(None);
        let connecting = self.client.get_multiplexed_async_connection_with_config(&config);
        let mut connection = timeout(CONNECT_TIMEOUT, connecting).await.context("no answer")??;
        self.call(&mut connection, "[]", CONNECT_TIMEOUT.max(self.timeout)).await?;
        *lock(&self.connection) = Some(connection);
        info!("Redis at {} is up", self.client.get_connection_info().addr());
        Ok(())
    }

    fn report(&self, why: &anyhow::Error) {
        let (place, why) = (self.client.get_connection_info().addr(), printable(&why.to_string()));
        warn!("Redis at {place} is down, so fleet request rules use their fallbacks: {why}");
    }
}
