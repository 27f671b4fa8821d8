//! Request rules, from the endpoint to real nginx and real Redis.
//!
//! Limits here refill by the day unless they must not, so a slow machine earns nothing.

mod bans;
mod endpoint;
mod fleet;
mod nginx;
mod operating;
mod redis;
mod script;

use limiter_tests::scene::rules::request as rule;

const CLIENT: &str = "192.0.2.1";
