//! Adaptive rates: the signals of the host's health, and the controller that they drive.

mod controller;
pub mod signal;

pub use controller::Controller;
