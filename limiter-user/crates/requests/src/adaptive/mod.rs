//! A rate that follows the host's health: the signals, and the controller that they drive.

mod controller;
pub mod signal;

pub use controller::Controller;
