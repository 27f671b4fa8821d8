//! Tests real daemons under one budget, with a real etcd and real packets.

mod demo;
mod failures;
mod hosts;
mod operators;
mod scene;
mod upgrade;
