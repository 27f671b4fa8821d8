//! The inside of the `limiter` binary, a library so that its tests can reach it.

pub mod demo;
pub mod lab;
pub mod policy;
