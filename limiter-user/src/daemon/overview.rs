//! What `status` reports, read from wherever this daemon keeps it and without waiting for the keeper.

use std::sync::{
    Arc,
    atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

use anyhow::Result;
use limiter_host::{
    kernel::{self, Pins},
    live,
    report::Status,
};
use limiter_requests::endpoint::Endpoint;

use super::Options;

/// What the keeper tells the other threads. Where there are pins, they have the last word.
#[derive(Default)]
pub struct Vitals {
    pub reload_failures: AtomicU64,
    pub policy_version: AtomicU32,
    /// For `confirm`; zero if none is awaited.
    pub deadline: AtomicU64,
}

#[derive(Clone)]
pub struct Overview {
    pub pins: Option<Pins>,
    pub vitals: Arc<Vitals>,
    endpoint: Option<Arc<Endpoint>>,
    shadow: bool,
}

impl Overview {
    pub fn new(options: &Options) -> Self {
        let (endpoint, shadow) = (options.endpoint.clone(), options.shadow);
        Self { pins: options.pins(), vitals: Arc::default(), endpoint, shadow }
    }

    pub fn status(&self) -> Result<Status> {
        let mut status = match &self.pins {
            Some(pins) => live::status(pins, true)?,
            None => self.unpinned(),
        };
        status.requests = self.endpoint.as_deref().map(Endpoint::tally);
        status.adaptive.extend(self.endpoint.iter().flat_map(|it| it.adaptive_rates()));
        Ok(status)
    }

    fn unpinned(&self) -> Status {
        let deadline = Some(self.vitals.deadline.load(Relaxed)).filter(|&it| it != 0);
        Status {
            policy_version: self.vitals.policy_version.load(Relaxed),
            shadow: self.shadow,
            disabled: self.endpoint.as_deref().is_some_and(Endpoint::is_disabled),
            confirm_within: deadline.map(|it| it.saturating_sub(kernel::now()) as f64 / 1e9),
            daemon: true,
            ..Status::default()
        }
    }
}
