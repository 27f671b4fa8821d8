//! The totals, and the state of the policy.

use anyhow::Result;
use limiter_common::layout::Switches;
use limiter_engine::report::Tally;

use super::seconds_until;
use crate::{
    kernel::Pins,
    report::{Guarded, Status, Successor},
};

pub fn status(pins: &Pins, daemon: bool) -> Result<Status> {
    let (generation, state) = pins.live()?;
    let switches = generation.switches()?;
    let links = pins.links()?.into_iter();
    Ok(Status {
        tally: Tally::new(&generation.manifest, &switches, state.totals(), |slot| {
            state.counts(slot)
        }),
        interfaces: links
            .map(|link| Guarded {
                mode: link.mode.name().into(),
                attached: link.index.is_some(),
                name: link.interface,
            })
            .collect(),
        policy_version: generation.manifest.generation,
        shadow: switches.off & Switches::SHADOW != 0,
        disabled: switches.off & Switches::DISABLED != 0,
        confirm_within: (switches.off & Switches::UNCONFIRMED != 0)
            .then(|| seconds_until(switches.deadline)),
        daemon,
        requests: generation.manifest.has_requests.then(Default::default),
        leases: super::leases::leases(&generation)?,
        adaptive: super::adaptive::rates(&generation)?,
        before: generation.successor().map(|(name, id)| Successor { name, id }),
    })
}
