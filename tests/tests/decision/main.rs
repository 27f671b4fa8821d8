//! The decision, in the pure core and in the loaded program. The kernel's half takes root.

mod advice;
mod bans;
mod bound;
mod capacity;
mod charging;
mod credit;
mod differential;
mod known;
mod naive;
mod parser;
mod payload;
mod pitfalls;
mod reference;
mod sockets;
mod state;
mod traffic;
