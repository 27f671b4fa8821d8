//! The daemon and the command line of `limiter`.

pub mod cli;
mod compat;
mod daemon;
mod demo;
mod http;
mod logging;
mod signals;
mod top;

#[doc(hidden)]
pub use compat::*;
