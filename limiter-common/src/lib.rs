//! The packet decision, written once. The XDP program, `replay` and the tests all run this code,
//! each giving it a [`Host`](host::Host) that holds the maps and tells the time.
//!
//! Everything here must pass the kernel's verifier: loops have constant bounds, indexes are
//! masked where they are used, and nothing panics.
#![no_std]
#![cfg_attr(
    target_arch = "bpf",
    feature(asm_experimental_arch, core_intrinsics),
    allow(internal_features)
)]

pub mod admit;
pub mod algorithm;
pub mod answer;
pub mod ban;
pub mod bucket;
pub mod classify;
pub mod decide;
pub mod edit;
pub mod frame;
pub mod host;
mod key;
pub mod kind;
pub mod known;
pub mod layout;
mod ledger;
pub mod opaque;
pub mod outcome;
pub mod packet;
mod refusal;
pub mod sample;
pub mod stake;
pub mod term;
pub mod trie;
pub mod word;
