//! Real servers and their real clients, told apart from a spoofed flood.
//!
//! Limits here refill by the day, so a bucket that a flood has emptied stays empty.

mod adaptive;
mod challenge;
mod containers;
mod examples;
mod host;
mod outcomes;
mod reserve;
mod sockets;
