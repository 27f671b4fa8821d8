//! Many hosts under one control plane, which is etcd.
//!
//! This is what hosts, allocators and operators keep in the store. What a host does about it is in
//! `daemon`.

mod access;
pub mod keys;
mod mirror;
mod name;
mod store;

pub use access::{Access, Endpoint};
pub use mirror::Mirror;
pub use name::Name;
pub use store::{Entries, Entry, Etcd, block_on, decode, encode};
