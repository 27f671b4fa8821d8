//! The daemon and the command line of `limiter`. They are a library so that tests can reach them.

pub mod cli;
pub mod daemon;
pub mod demo;
pub mod http;
pub mod report;
pub mod top;
