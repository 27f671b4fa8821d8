//! Writes the settings of one etcd member, for `/etc/default/etcd`.

use crate::{
    Endpoint,
    access::{AUTHORITY, CERTIFICATE, KEY},
};

/// The common name in every member's certificate. Hosts have certificates of the same authority,
/// and only this name keeps them off the members' peer port.
pub(crate) const NAME: &str = "limiter-store";
pub(crate) const SETTINGS: &str = "etcd.env";
/// Where a member's directory is to be copied.
pub const INSTALLED: &str = "/etc/etcd/limiter";

pub(crate) fn name(member: &Endpoint) -> String {
    format!("{}-{}", member.host.replace(':', "_"), member.port)
}

pub(crate) fn settings(member: &Endpoint, all: &[Endpoint]) -> String {
    let peer = |member: &Endpoint| Endpoint { port: member.port.wrapping_add(1), ..member.clone() };
    // etcd binds only to addresses.
    let host = if member.address().is_some() { &member.host } else { "0.0.0.0" };
    let bound = Endpoint { host: host.into(), ..member.clone() };
    let cluster = Vec::from_iter(all.iter().map(|one| format!("{}={}", name(one), peer(one))));
    format!(
        "\
ETCD_NAME={name}
ETCD_DATA_DIR=/var/lib/etcd/limiter
ETCD_INITIAL_CLUSTER={cluster}
ETCD_ADVERTISE_CLIENT_URLS={member}
ETCD_LISTEN_CLIENT_URLS={bound}
ETCD_INITIAL_ADVERTISE_PEER_URLS={peer}
ETCD_LISTEN_PEER_URLS={bound_peer}

ETCD_CLIENT_CERT_AUTH=true
ETCD_TRUSTED_CA_FILE={INSTALLED}/{AUTHORITY}
ETCD_CERT_FILE={INSTALLED}/{CERTIFICATE}
ETCD_KEY_FILE={INSTALLED}/{KEY}
ETCD_ENABLE_GRPC_GATEWAY=false

# Without the common name, any host's certificate would let it act as a member.
ETCD_PEER_CLIENT_CERT_AUTH=true
ETCD_PEER_CERT_ALLOWED_CN={NAME}
ETCD_PEER_TRUSTED_CA_FILE={INSTALLED}/{AUTHORITY}
ETCD_PEER_CERT_FILE={INSTALLED}/{CERTIFICATE}
ETCD_PEER_KEY_FILE={INSTALLED}/{KEY}

# Hosts write all the time, and nothing reads old revisions.
ETCD_AUTO_COMPACTION_MODE=periodic
ETCD_AUTO_COMPACTION_RETENTION=1m
# Without lease checkpoints, each new leader restarts the timers of bans and scheduled pushes.
# etcd 3.7 and later ignore the next line, and need the one after it. 3.6 takes either, not both.
ETCD_EXPERIMENTAL_ENABLE_LEASE_CHECKPOINT=true
#ETCD_FEATURE_GATES=LeaseCheckpoint=true
# With its default logger, etcd 3.4 crashes when lease checkpoints are on.
ETCD_LOGGER=zap
",
        name = name(member),
        cluster = cluster.join(","),
        peer = peer(member),
        bound_peer = peer(&bound),
    )
}
