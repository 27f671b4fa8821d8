//! Policies, bans and switches on their way from an operator, through a real etcd, to real hosts.

mod etcd_versions;
mod guide;
mod orders;
mod outages;
mod pushes;
mod security;
mod site;

/// A policy that drops UDP to `port`, by a rule named for it.
fn deny(port: u16) -> String {
    format!("[[deny]]\nname = \"port-{port}\"\nprotocol = \"udp\"\nport = {port}\n")
}
