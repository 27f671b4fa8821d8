//! Asks the kernel about links, addresses and routes.
//!
//! Attributes stay bytes until they are wanted, so that none that a newer kernel adds can fail.

use std::{net::IpAddr, os::fd::AsRawFd};

use anyhow::{Result, anyhow};
use netlink_packet_core::{
    NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR, NetlinkBuffer, NlasIterator,
};
use nix::{
    errno::Errno,
    sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType},
};

const HEADER: usize = size_of::<libc::nlmsghdr>();

#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        let found = NlasIterator::new(self.0).map_while(Result::ok).find(|it| it.kind() == kind)?;
        let length = found.length().into();
        found.into_inner().get(4..length)
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        number(self.get(kind)?)
    }

    pub fn address(self, kind: u16) -> Option<IpAddr> {
        address(self.get(kind)?)
    }
}

pub fn number(bytes: &[u8]) -> Option<u32> {
    bytes.first_chunk().copied().map(u32::from_ne_bytes)
}

pub fn address(bytes: &[u8]) -> Option<IpAddr> {
    let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
    v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

/// Visits every object of a kind, whose messages open with `N` bytes of fixed fields.
pub fn dump<const N: usize>(kind: u16, visit: impl FnMut(&[u8; N], Attributes)) -> Result<()> {
    ask(kind, NLM_F_DUMP, &[0; N], visit)
}

/// Visits the one object that `fixed` and `addresses` pick.
pub fn get<const N: usize>(
    kind: u16,
    fixed: [u8; N],
    addresses: impl IntoIterator<Item = (u16, IpAddr)>,
    visit: impl FnMut(&[u8; N], Attributes),
) -> Result<()> {
    let mut body = fixed.to_vec();
    for (attribute, address) in addresses {
        let octets = match address {
            IpAddr::V4(v4) => v4.octets().to_vec(),
            IpAddr::V6(v6) => v6.octets().to_vec(),
        };
        body.extend([4 + octets.len() as u16, attribute].map(u16::to_ne_bytes).concat());
        body.extend(octets);
    }
    ask(kind, 0, &body, visit)
}

fn ask<const N: usize>(
    kind: u16,
    flags: u16,
    body: &[u8],
    mut visit: impl FnMut(&[u8; N], Attributes),
) -> Result<()> {
    let fd = socket::socket(
        AddressFamily::Netlink,
        SockType::Raw,
        SockFlag::SOCK_CLOEXEC,
        SockProtocol::NetlinkRoute,
    )?;
    let mut request = NetlinkBuffer::new([&[0; HEADER], body].concat());
    request.set_length((HEADER + body.len()) as u32);
    request.set_message_type(kind);
    request.set_flags(NLM_F_REQUEST | flags);
    socket::send(fd.as_raw_fd(), &request.into_inner(), MsgFlags::empty())?;

    let mut buffer = vec![0; 64 << 10];
    loop {
        let length = socket::recv(fd.as_raw_fd(), &mut buffer, MsgFlags::empty())?;
        let mut rest = &buffer[..length];
        while !rest.is_empty() {
            let message = NetlinkBuffer::new_checked(rest).map_err(|error| anyhow!("{error}"))?;
            let payload = message.payload();
            match (message.message_type(), payload.split_first_chunk()) {
                (NLMSG_DONE, _) => return Ok(()),
                (NLMSG_ERROR, _) => {
                    let code = number(payload).unwrap_or(0).wrapping_neg();
                    return Err(Errno::from_raw(code as i32).into());
                }
                (_, Some((fixed, attributes))) => visit(fixed, Attributes(attributes)),
                (_, None) => {}
            }
            rest = rest.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        }
        if flags != NLM_F_DUMP {
            return Ok(());
        }
    }
}
