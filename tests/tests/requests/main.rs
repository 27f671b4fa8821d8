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

/// A rule of that name, with keys separated by semicolons.
fn rule(name: &str, keys: &str) -> String {
    format!("[[request]]\nname = '{name}'\n{}\n", keys.replace("; ", "\n"))
}

const CLIENT: &str = "192.0.2.1";
