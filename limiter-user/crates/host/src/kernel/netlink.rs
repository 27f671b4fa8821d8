//! Asks the kernel about links, addresses, routes and drivers.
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
/// The size of `ifinfomsg`.
pub const LINK: usize = 16;

#[derive(Clone, Copy)]
pub struct Attributes<'a>(pub &'a [u8]);

impl<'a> Attributes<'a> {
    pub fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        NlasIterator::new(self.0).map_while(Result::ok).filter_map(|found| {
            let (kind, length) = (found.kind(), found.length().into());
            Some((kind, found.into_inner().get(4..length)?))
        })
    }

    pub fn get(self, kind: u16) -> Option<&'a [u8]> {
        self.all().find(|found| found.0 == kind).map(|(_, value)| value)
    }

    /// Empty if there is none.
    pub fn nested(self, kind: u16) -> Self {
        Self(self.get(kind).unwrap_or_default())
    }

    pub fn text(self, kind: u16) -> Option<String> {
        Some(String::from_utf8_lossy(self.get(kind)?.strip_suffix(b"\0")?).into_owned())
    }

    pub fn number(self, kind: u16) -> Option<u32> {
        number(self.get(kind)?)
    }

    pub fn address(self, kind: u16) -> Option<IpAddr> {
        address(self.get(kind)?)
    }

    /// Of a link: the device that it is stacked on.
    pub fn lower_device(self) -> Option<u32> {
        let kind = self.nested(libc::IFLA_LINKINFO).get(libc::IFLA_INFO_KIND);
        // A veth's link is its peer, and one in another namespace has an index of that one's.
        let stacked = kind != Some(b"veth\0") && self.get(libc::IFLA_LINK_NETNSID).is_none();
        self.number(libc::IFLA_LINK).filter(|_| stacked)
    }
}

pub fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let header = [4 + value.len() as u16, kind].map(u16::to_ne_bytes);
    let mut bytes = [header.as_flattened(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// A family of generic netlink, such as `ethtool`.
#[derive(Clone, Copy)]
pub struct Family(u16);

impl Family {
    /// `None` if this kernel lacks it.
    pub fn named(name: &str) -> Option<Self> {
        let name = attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, &[name.as_bytes(), &[0]].concat());
        let answer = Self(libc::GENL_ID_CTRL as u16).ask(libc::CTRL_CMD_GETFAMILY as u8, &name)?;
        let id = Attributes(&answer).get(libc::CTRL_ATTR_FAMILY_ID as u16)?;
        Some(Self(u16::from_ne_bytes(*id.first_chunk()?)))
    }

    /// The attributes of the answer, or `None` if the kernel or the driver has none.
    pub fn ask(self, command: u8, attributes: &[u8]) -> Option<Vec<u8>> {
        let (body, mut answer) = ([&[command, 1, 0, 0], attributes].concat(), None);
        let keep = |_: &[u8; 4], attributes: Attributes| answer = Some(attributes.0.to_vec());
        ask(SockProtocol::NetlinkGeneric, self.0, 0, &body, keep).ok()?;
        answer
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
    ask(SockProtocol::NetlinkRoute, kind, NLM_F_DUMP, &[0; N], visit)
}

/// Visits the one object that `fixed` and `addresses` pick.
pub fn get<const N: usize>(
    kind: u16,
    fixed: [u8; N],
    addresses: impl IntoIterator<Item = (u16, IpAddr)>,
    visit: impl FnMut(&[u8; N], Attributes),
) -> Result<()> {
    let mut body = fixed.to_vec();
    for (role, address) in addresses {
        let octets = match address {
            IpAddr::V4(v4) => v4.octets().to_vec(),
            IpAddr::V6(v6) => v6.octets().to_vec(),
        };
        body.extend(attribute(role, &octets));
    }
    ask(SockProtocol::NetlinkRoute, kind, 0, &body, visit)
}

fn ask<const N: usize>(
    protocol: SockProtocol,
    kind: u16,
    flags: u16,
    body: &[u8],
    mut visit: impl FnMut(&[u8; N], Attributes),
) -> Result<()> {
    let fd =
        socket::socket(AddressFamily::Netlink, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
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
