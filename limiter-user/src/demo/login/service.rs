//! Acts as a small login server. Like a real one it hashes each password slowly before it can tell
//! a good request from a bad one, so a flood costs it far more than it costs the sender.

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use bytes::{Buf, BufMut};

/// This many rounds take about a tenth of a millisecond. What the policy admits then takes a
/// twentieth of a CPU, which even a busy machine has to spare.
const ROUNDS: usize = 50_000;
/// How long a reader blocks before it looks whether it should stop.
pub(super) const POLL: Duration = Duration::from_millis(20);

pub(super) fn request(password: u64) -> [u8; 8] {
    password.to_be_bytes()
}

/// Returns the answer to a request: the password, and then its hash.
pub(super) fn answer(password: u64) -> [u8; 16] {
    // A plain loop, unlike an iterator, is nearly as fast in an unoptimised build.
    let (mut hash, mut round) = (!password, 0);
    while round < ROUNDS {
        hash = (hash ^ hash >> 29).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        round += 1;
    }
    let mut answer = [0; 16];
    let mut rest = &mut answer[..];
    rest.put_u64(password);
    rest.put_u64(hash);
    answer
}

/// Returns the password at the start of a request or an answer.
pub(super) fn password(mut message: &[u8]) -> Option<u64> {
    message.try_get_u64().ok()
}

/// Answers requests in the order they came, until `over` is set.
pub(super) fn serve(socket: &UdpSocket, over: &AtomicBool) -> io::Result<()> {
    socket.set_read_timeout(Some(POLL))?;
    let mut request = [0; 8];
    while !over.load(Ordering::Relaxed) {
        if let Some((length, client)) = receive(socket, &mut request)?
            && let Some(password) = password(&request[..length])
        {
            // A forged source has no route back, which the server learns only now.
            let _ = socket.send_to(&answer(password), client);
        }
    }
    Ok(())
}

/// Returns the next datagram's length and sender, if one comes in time.
pub(super) fn receive(
    socket: &UdpSocket,
    buffer: &mut [u8],
) -> io::Result<Option<(usize, SocketAddr)>> {
    match socket.recv_from(buffer) {
        Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {
            Ok(None)
        }
        received => received.map(Some),
    }
}
