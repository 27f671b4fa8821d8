//! Asks the kernel's own socket tables about a packet.
//!
//! The two functions that do so are exported, so that the verifier walks each once.
#![allow(unsafe_code)]

use aya_ebpf::{
    bindings::{
        BPF_F_CURRENT_NETNS, BPF_TCP_ESTABLISHED, BPF_TCP_LISTEN, BPF_TCP_TIME_WAIT, bpf_sock,
        xdp_md,
    },
    helpers::generated::{
        bpf_sk_lookup_udp, bpf_sk_release, bpf_skc_lookup_tcp, bpf_tcp_check_syncookie,
        bpf_tcp_gen_syncookie, bpf_xdp_load_bytes,
    },
};
use limiter_common::{
    kind::{self, ACK, RST, SYN, Transport},
    layout::Socket,
    opaque::opaque,
    packet::Packet,
};

use crate::{apart::doubted, maps};

const IP_HEADER: usize = 40;
const TCP_HEADER: usize = 20;

#[inline(always)]
pub fn of(context: *mut xdp_md, packet: &Packet) -> Socket {
    match limiter_socket(context, packet) {
        1 => Socket::None,
        2 => Socket::Connected,
        3 => Socket::Established,
        _ => Socket::Open,
    }
}

#[inline(always)]
pub fn cookie(context: *mut xdp_md, packet: &Packet) -> Option<u64> {
    u64::try_from(limiter_cookie(context, packet)).ok()
}

#[inline(always)]
fn checked<'a>(packet: *const Packet) -> Option<&'a Packet> {
    // SAFETY: both callers pass a reference that outlives the call.
    unsafe { doubted(packet).as_ref() }
}

#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn limiter_socket(context: *mut xdp_md, packet: *const Packet) -> u32 {
    let Some(packet) = checked(packet) else { return Socket::Open as u32 };
    let socket = match packet.kind.transport() {
        Some(Transport::Tcp { flags }) if flags & (SYN | ACK) == SYN => Socket::Open,
        Some(Transport::Tcp { flags }) => match Found::new::<true>(context, packet) {
            None => Socket::None,
            Some(found) => match found.state() {
                BPF_TCP_LISTEN if flags & (SYN | RST | ACK) == ACK => {
                    found.by_cookie(context, packet)
                }
                BPF_TCP_LISTEN => Socket::None,
                BPF_TCP_ESTABLISHED => Socket::Established,
                BPF_TCP_TIME_WAIT => Socket::Open,
                // Half-open ones too: a handshake's last ACK finds one.
                _ => Socket::Connected,
            },
        },
        Some(Transport::Ports(kind::UDP) | Transport::QuicInitial) => {
            match Found::new::<false>(context, packet) {
                None => Socket::None,
                Some(found) if found.state() == BPF_TCP_ESTABLISHED => Socket::Connected,
                Some(_) => Socket::Open,
            }
        }
        _ => Socket::Open,
    };
    socket as u32
}

/// Negative where the SYN must not be answered, or its listener gives no cookies.
#[inline(never)]
#[unsafe(no_mangle)]
extern "C" fn limiter_cookie(context: *mut xdp_md, packet: *const Packet) -> i64 {
    let Some(packet) =
        checked(packet).filter(|packet| packet.tcp_flags().is_some() && packet.is_unicast())
    else {
        return -1;
    };
    let Some(Headers { ip, tcp, link }) = Headers::copy(context, packet) else { return -1 };
    // A frame to a broadcast or multicast address would be answered by every host on the link.
    if (link[0] | link[6]) & 1 != 0 {
        return -1;
    }
    // Spelled so that the verifier sees both bounds. The parser has checked the lower.
    let size = opaque((usize::from(tcp[12] >> 4) * 4).wrapping_sub(TCP_HEADER))
        .min(tcp.len() - TCP_HEADER)
        + TCP_HEADER;
    if !load(context, packet.inner.transport, tcp.as_mut_ptr(), size) {
        return -1;
    }
    let Some(found) = Found::new::<true>(context, packet) else { return -1 };
    // The lookup also finds TIME_WAIT and request sockets, which are smaller than a full socket.
    // The helper reads past their end on kernels that do not check the state first.
    if found.state() != BPF_TCP_LISTEN {
        return -1;
    }
    // SAFETY: the socket is a held listener, and both buffers are as long as stated.
    unsafe {
        bpf_tcp_gen_syncookie(
            found.0.cast(),
            ip.as_mut_ptr().cast(),
            IP_HEADER as u32,
            tcp.as_mut_ptr().cast(),
            size as u32,
        )
    }
}

#[inline(always)]
fn load(context: *mut xdp_md, offset: u16, buffer: *mut u8, size: usize) -> bool {
    // SAFETY: each caller's buffer has room for `size` bytes.
    unsafe { bpf_xdp_load_bytes(context, offset.into(), buffer.cast(), size as u32) == 0 }
}

/// Copies, since the frame may lie in several buffers. `tcp` has its first twenty bytes.
struct Headers {
    link: &'static mut [u8; 12],
    ip: &'static mut [u8; IP_HEADER],
    tcp: &'static mut [u8; 60],
}

impl Headers {
    #[inline(always)]
    fn copy(context: *mut xdp_md, packet: &Packet) -> Option<Self> {
        let (ip, rest) = maps::head_buffer()?.split_first_chunk_mut()?;
        let (tcp, rest) = rest.split_first_chunk_mut()?;
        let link = rest.first_chunk_mut()?;
        // IPv4 with TCP is never shorter than an IPv6 header.
        let copied = load(context, 0, link.as_mut_ptr(), 12)
            && load(context, packet.inner.network, ip.as_mut_ptr(), IP_HEADER)
            && load(context, packet.inner.transport, tcp.as_mut_ptr(), TCP_HEADER);
        copied.then_some(Self { link, ip, tcp })
    }
}

/// A socket, held until this is dropped.
struct Found(*mut bpf_sock);

impl Found {
    #[inline(always)]
    fn new<const TCP: bool>(context: *mut xdp_md, packet: &Packet) -> Option<Self> {
        let word = |half: u64, shift: u32| ((half >> shift) as u32).to_be();
        let ([a, b], [c, d], ports) = (packet.source, packet.destination, word(packet.ends, 0));
        let find = |tuple: *mut u32, size: u32| {
            let here = BPF_F_CURRENT_NETNS as u64;
            // SAFETY: the tuple is laid out as the kernel's for its family, and is `size` bytes.
            unsafe {
                match TCP {
                    true => bpf_skc_lookup_tcp(context.cast(), tuple.cast(), size, here, 0),
                    false => bpf_sk_lookup_udp(context.cast(), tuple.cast(), size, here, 0),
                }
            }
        };
        let socket = match packet.family() {
            0 => find([word(a, 32), word(c, 32), ports].as_mut_ptr(), 12),
            _ => find(
                [
                    word(a, 32),
                    word(a, 0),
                    word(b, 32),
                    word(b, 0),
                    word(c, 32),
                    word(c, 0),
                    word(d, 32),
                    word(d, 0),
                    ports,
                ]
                .as_mut_ptr(),
                36,
            ),
        };
        (!socket.is_null()).then(|| Self(socket))
    }

    #[inline(always)]
    fn state(&self) -> u32 {
        // SAFETY: the socket is held.
        unsafe { (*self.0).state }
    }

    /// What an ACK is to this listener.
    ///
    /// A cookie holds only for a connection's first byte, and the segments after that may come in
    /// the same batch, before the stack has made a socket. So each CPU remembers its latest cookies.
    #[inline(always)]
    fn by_cookie(&self, context: *mut xdp_md, packet: &Packet) -> Socket {
        let Some(Headers { ip, tcp, .. }) = Headers::copy(context, packet) else {
            return Socket::None;
        };
        let cookie = u32::from_ne_bytes([tcp[8], tcp[9], tcp[10], tcp[11]]);
        let parts = [packet.source[0], packet.source[1], packet.ends, cookie.into()];
        let hash = parts.into_iter().fold(0_u64, |hash, part| {
            (hash.rotate_left(29) ^ part).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        });
        let Some(recent) = maps::recent_cookie((hash >> 56) as u8) else { return Socket::None };
        // SAFETY: the socket is held, and both buffers are as long as stated.
        let error = unsafe {
            bpf_tcp_check_syncookie(
                self.0.cast(),
                ip.as_mut_ptr().cast(),
                IP_HEADER as u32,
                tcp.as_mut_ptr().cast(),
                TCP_HEADER as u32,
            )
        };
        if error == 0 {
            *recent = hash | 1;
            return Socket::Established;
        }
        if *recent == hash | 1 { Socket::Connected } else { Socket::None }
    }
}

impl Drop for Found {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: the lookup took this reference, and nothing else gives it back.
        unsafe { bpf_sk_release(self.0.cast()) };
    }
}
