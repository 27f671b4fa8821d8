//! The inside of the `limiter` binary, a library so that its tests can reach it. It is not an
//! interface for other programs: they have the command line and its JSON.
//!
//! Each module imports only from those before it in this list.
//!
//! - With no kernel and no network: `policy`, `capture`, `compile`, `model`, `lease`, `report`,
//!   `explain`, `request`, `replay`, `suggest`.
//! - On one host: `kernel`, `guard`, `doctor`, `store`, `api`, `live`, `top`.
//! - Over the network: `fleet`, `endpoint`, `adaptive`, `http`.
//! - All together: `daemon`, `lab`, `demo`, `cli`. `lab` makes the private networks of `demo` and
//!   of the tests.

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
