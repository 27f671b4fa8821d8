//! Real daemons under one budget, with a real etcd and real packets.

mod failures;
mod hosts;
mod operators;
mod scene;
