//! The inside of the `limiter` binary, a library so that its tests can reach it. It is not an
//! interface for other programs: they have the command line and its JSON.
//!
//! Imports run one way. First come the modules that need no root: `policy`, `compile`, `model`,
//! `explain`, `capture`, `report`, `request`, `replay` and `suggest`. Then `kernel`, `guard`,
//! `doctor`, `store`, `api`, `live`, `fleet`, `endpoint`, `adaptive`, `http`, `top`, `daemon` and
//! `cli`. `lab` makes the private networks of `demo` and of the tests.

pub mod adaptive;
pub mod api;
pub mod capture;
pub mod cli;
pub mod compile;
pub mod daemon;
pub mod demo;
pub mod doctor;
pub mod endpoint;
pub mod explain;
pub mod fleet;
pub mod guard;
pub mod http;
pub mod kernel;
pub mod lab;
pub mod lease;
pub mod live;
pub mod model;
pub mod policy;
pub mod replay;
pub mod report;
pub mod request;
pub mod store;
pub mod suggest;
pub mod top;
