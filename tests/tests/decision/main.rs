//! Tests the decision, both in the model and in the loaded program. The kernel's tests need root.

mod advice;
mod algorithms;
mod bans;
mod bound;
mod capacity;
mod charging;
mod credit;
mod differential;
mod hierarchy;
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
mod released_api;
mod replies;
mod reuse;
mod sockets;
mod state;
mod traffic;
