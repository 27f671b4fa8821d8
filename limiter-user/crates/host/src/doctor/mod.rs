//! What this host lacks, for limiter and for a policy, and how to mend it.
//!
//! It only reads. Facts are gathered first and judged apart, so that tests can describe hosts and
//! cards that they do not have.

mod card;
mod device;
mod host;
mod policy;

pub use card::{Plan, for_interfaces};
pub use device::Device;
pub use host::Host;
pub use policy::{answers, for_any_policy, for_policy};

use crate::report::{Finding, Health};

fn good(check: &'static str, message: impl Into<String>) -> Finding {
    Finding { check, health: Health::Good, message: message.into(), remedy: None }
}

/// It works, and could work better.
fn advice(check: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding { health: Health::Good, ..lacking(check, message, remedy) }
}

fn lacking(check: &'static str, message: impl Into<String>, remedy: impl Into<String>) -> Finding {
    Finding { check, health: Health::Lacking, message: message.into(), remedy: Some(remedy.into()) }
}

fn sysctl(name: &str) -> Option<u32> {
    let path = format!("/proc/sys/{}", name.replace('.', "/"));
    std::fs::read_to_string(path).ok()?.trim().parse().ok()
}
