//! A private network to try the limiter in: namespaces, the wires between them, and traffic.
//!
//! No namespace made here has a route out, so nothing sent here can leave the machine.

mod bpffs;
mod checksum;
mod cpu;
mod flood;
mod namespace;
pub mod packet;
mod process;
mod wire;

pub use bpffs::Bpffs;
pub use cpu::{cpus, pin_to_cpu};
pub use flood::{Flood, Sender, Sent};
pub use namespace::Namespace;
pub use process::{Process, output_of};
pub use wire::{End, Wire, WireOptions};
