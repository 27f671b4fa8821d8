//! Many hosts under one control plane, which is etcd.
//!
//! This is what hosts, allocators and operators keep in the store. What a host does about it is in
//! `daemon`.

mod access;
pub mod bans;
pub mod budget;
pub mod enrolment;
pub mod history;
pub mod hosts;
pub mod keys;
pub mod lease;
mod mirror;
mod name;
pub mod policy;
pub mod report;
mod status;
mod store;
pub mod switches;
mod timer;
pub mod trust;

pub use access::{Access, Endpoint};
pub use limiter_host::store::{encode, versioned as decode};
pub use mirror::Mirror;
pub use name::Name;
pub use policy::{Live, Published};
pub use status::{progress, status};
pub use store::{Entries, Entry, Etcd, block_on};
