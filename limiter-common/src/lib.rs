//! The decision on a packet, written once. The XDP program, `replay`, `explain` and the tests all run
//! this code, and each supplies a [`Host`](abi::Host) that holds the maps and tells the time.
//!
//! Each module imports only from those above it in this table.
//!
//! | Module | Job |
//! |---|---|
//! | [`verifier`] | Keeps the optimiser from emitting code that the BPF verifier refuses. |
//! | [`abi`] | Defines what the maps hold, and the traits through which the rest reaches them. |
//! | [`parse`] | Turns a frame into a [`Packet`](abi::Packet). |
//! | [`classify`] | Finds the rules that a packet matches. |
//! | [`meter`] | Works out which bucket a packet is charged to, and how much. |
//! | [`admit`] | Charges all of a packet's limits or none, and keeps bans and known clients. |
//! | [`act`] | Counts a verdict, and answers, redirects or marks the frame. |
//! | [`datapath`] | Runs those steps in order. Start reading here. |
//!
//! All of it must pass the verifier: loops have constant bounds, indexes are masked where they are
//! used, and nothing panics.
#![no_std]
#![cfg_attr(
    target_arch = "bpf",
    feature(asm_experimental_arch, core_intrinsics),
    allow(internal_features)
)]

pub mod abi;
pub mod act;
pub mod admit;
pub mod classify;
#[cfg(not(target_arch = "bpf"))]
mod compat;
pub mod datapath;
pub mod meter;
pub mod parse;
pub mod verifier;

#[cfg(not(target_arch = "bpf"))]
#[doc(hidden)]
pub use compat::modules::*;
