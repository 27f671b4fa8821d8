//! Tells a service manager how the daemon is, in the protocol of `sd_notify(3)`.

use std::{
    env,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    time::Duration,
};

use limiter_host::kernel;

pub fn ready() {
    tell("READY=1");
}

/// Ready again when this is dropped, since a failed reload leaves the old policy in force.
pub struct Reloading(());

impl Reloading {
    pub fn begin() -> Self {
        tell(&format!("RELOADING=1\nMONOTONIC_USEC={}", kernel::now() / 1000));
        Self(())
    }
}

impl Drop for Reloading {
    fn drop(&mut self) {
        ready();
    }
}

fn tell(message: &str) {
    let Some(name) = env::var_os("NOTIFY_SOCKET") else { return };
    let send = || {
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(&name),
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(Duration::from_secs(5)))?;
        socket.send_to_addr(message.as_bytes(), &address?)
    };
    if let Err(error) = send() {
        tracing::warn!("cannot reach the service manager at {}: {error}", name.display());
    }
}
