//! Reports the daemon's state to a service manager, in the protocol of `sd_notify(3)`.
//!
//! The `sd-notify` crate is not used because it cannot reach a socket in the abstract namespace.

use std::{
    env,
    ffi::OsStr,
    io,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            ffi::OsStrExt,
            net::{SocketAddr, UnixDatagram},
        },
    },
    sync::{LazyLock, mpsc},
    thread,
};

use limiter_host::kernel;
use tracing::warn;

/// Messages are sent from their own thread, because a send blocks while the manager's queue is full.
static QUEUE: LazyLock<Option<mpsc::Sender<String>>> = LazyLock::new(|| {
    let socket = env::var_os("NOTIFY_SOCKET")?;
    let (queue, messages) = mpsc::channel::<String>();
    thread::spawn(move || {
        for error in messages.iter().filter_map(|message| send(&socket, &message).err()) {
            warn!("cannot reach the service manager at {}: {error}", socket.display());
        }
    });
    Some(queue)
});

pub(super) fn ready() {
    notify("READY=1".into());
}

/// Reports readiness when dropped, even after a failed reload: the old policy is then still active.
pub(super) struct Reloading(());

impl Reloading {
    pub fn begin() -> Self {
        notify(format!("RELOADING=1\nMONOTONIC_USEC={}", kernel::now() / 1000));
        Self(())
    }
}

impl Drop for Reloading {
    fn drop(&mut self) {
        ready();
    }
}

fn notify(message: String) {
    QUEUE.as_ref().map(|queue| queue.send(message));
}

fn send(socket: &OsStr, message: &str) -> io::Result<usize> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name),
        None => SocketAddr::from_pathname(socket),
    };
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address?)
}
