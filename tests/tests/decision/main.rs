//! The decision, in the pure core and in the loaded program. The kernel's half takes root.

mod advice;
mod algorithms;
mod answers;
mod bans;
mod bound;
mod capacity;
mod charging;
mod credit;
mod differential;
mod families;
mod known;
mod leases;
mod link_control;
mod naive;
mod nat64;
mod outcomes;
mod parser;
mod payload;
mod pitfalls;
mod quotas;
mod reference;
mod reuse;
mod sockets;
mod state;
mod traffic;
