//! The `bpf` commands that aya does not offer as we need them.
//!
//! Its attach falls back from a link to netlink without a word, its link info lacks the
//! interface, and it has no batch lookup.
#![allow(unsafe_code)]

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use bytemuck::{Pod, Zeroable};

const MAP_LOOKUP_ELEM: i32 = 1;
const MAP_UPDATE_ELEM: i32 = 2;
const MAP_DELETE_ELEM: i32 = 3;
const OBJ_PIN: i32 = 6;
const OBJ_GET: i32 = 7;
const OBJ_GET_INFO_BY_FD: i32 = 15;
const MAP_LOOKUP_BATCH: i32 = 24;
const LINK_CREATE: i32 = 28;
const LINK_UPDATE: i32 = 29;
const LINK_DETACH: i32 = 34;
const ATTACH_XDP: u32 = 37;

/// # Safety
/// `attributes` must be laid out as `command` expects, and each pointer in it must be valid for
/// what the command reads and writes through it.
unsafe fn bpf<T>(command: i32, attributes: &mut T) -> io::Result<i32> {
    // SAFETY: the caller's promise.
    match unsafe {
        libc::syscall(libc::SYS_bpf, command, std::ptr::from_mut(attributes), size_of::<T>())
    } {
        ..0 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

fn raw(fd: BorrowedFd) -> u32 {
    fd.as_raw_fd() as u32
}

#[repr(C)]
struct Object {
    path: u64,
    fd: u32,
    flags: u32,
}

pub fn pin(fd: BorrowedFd, path: &Path) -> io::Result<()> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string that outlives the call.
    unsafe { bpf(OBJ_PIN, &mut Object { path: path.as_ptr() as u64, fd: raw(fd), flags: 0 }) }
        .map(drop)
}

pub fn open(path: &Path) -> io::Result<OwnedFd> {
    let path = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: the path is a C string that outlives the call, which returns a new descriptor.
    unsafe {
        bpf(OBJ_GET, &mut Object { path: path.as_ptr() as u64, fd: 0, flags: 0 })
            .map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

pub fn create_link(program: BorrowedFd, interface: u32, flags: u32) -> io::Result<OwnedFd> {
    // SAFETY: the attributes hold no pointer, and the call returns a new descriptor.
    unsafe {
        bpf(LINK_CREATE, &mut [raw(program), interface, ATTACH_XDP, flags])
            .map(|fd| OwnedFd::from_raw_fd(fd))
    }
}

pub fn update_link(link: BorrowedFd, program: BorrowedFd) -> io::Result<()> {
    // SAFETY: the attributes hold no pointer.
    unsafe { bpf(LINK_UPDATE, &mut [raw(link), raw(program)]) }.map(drop)
}

pub fn detach_link(link: BorrowedFd) -> io::Result<()> {
    // SAFETY: the attributes hold no pointer.
    unsafe { bpf(LINK_DETACH, &mut [raw(link)]) }.map(drop)
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct LinkInfo {
    _kind_and_id: [u32; 2],
    pub program: u32,
    _padding: u32,
    /// Zero once the interface has gone.
    pub interface: u32,
}

pub fn link_info(link: BorrowedFd) -> io::Result<LinkInfo> {
    #[repr(C)]
    struct Query(u32, u32, u64);
    let mut info = LinkInfo::zeroed();
    // SAFETY: the kernel writes at most the size given, and this prefix of its struct holds no
    // pointer for an XDP link.
    unsafe {
        bpf(
            OBJ_GET_INFO_BY_FD,
            &mut Query(raw(link), size_of::<LinkInfo>() as u32, (&raw mut info) as u64),
        )
    }?;
    Ok(info)
}

#[repr(C)]
struct Element {
    map: u32,
    padding: u32,
    key: u64,
    value: u64,
    flags: u64,
}

fn element<K>(map: BorrowedFd, key: &K, value: u64) -> Element {
    Element { map: raw(map), padding: 0, key: std::ptr::from_ref(key) as u64, value, flags: 0 }
}

/// # Safety
/// Here and below, `K` and `V` must have the sizes of the map's keys and values.
pub unsafe fn lookup<K: Pod, V: Pod>(map: BorrowedFd, key: &K, value: &mut V) -> io::Result<()> {
    // SAFETY: both pointers come from references of the right sizes.
    unsafe { bpf(MAP_LOOKUP_ELEM, &mut element(map, key, std::ptr::from_mut(value) as u64)) }
        .map(drop)
}

/// # Safety
/// As for [`lookup`].
pub unsafe fn update<K: Pod, V: Pod>(map: BorrowedFd, key: &K, value: &V) -> io::Result<()> {
    // SAFETY: both pointers come from references of the right sizes.
    unsafe { bpf(MAP_UPDATE_ELEM, &mut element(map, key, std::ptr::from_ref(value) as u64)) }
        .map(drop)
}

/// # Safety
/// As for [`lookup`].
pub unsafe fn delete<K: Pod>(map: BorrowedFd, key: &K) -> io::Result<()> {
    // SAFETY: the key comes from a reference of the right size.
    unsafe { bpf(MAP_DELETE_ELEM, &mut element(map, key, 0)) }.map(drop)
}

/// Visits a hash map chain by chain. Unlike a walk by key, this never starts over when an entry
/// vanishes, so it ends however fast the map churns.
///
/// # Safety
/// As for [`lookup`].
pub unsafe fn scan<K: Pod, V: Pod>(
    map: BorrowedFd,
    mut visit: impl FnMut(&K, &V),
) -> io::Result<()> {
    #[repr(C)]
    struct Batch {
        from: u64,
        next: u64,
        keys: u64,
        values: u64,
        count: u32,
        map: u32,
    }
    const BATCH: usize = 4096;
    let (mut keys, mut values) = (vec![K::zeroed(); BATCH], vec![V::zeroed(); BATCH]);
    let mut cursor = 0_u64;
    let mut from = 0;
    loop {
        let next = (&raw mut cursor) as u64;
        let mut batch = Batch {
            from,
            next,
            keys: keys.as_mut_ptr() as u64,
            values: values.as_mut_ptr() as u64,
            count: BATCH as u32,
            map: raw(map),
        };
        // SAFETY: each buffer holds `count` items, and a hash map's cursor is four bytes.
        let last = match unsafe { bpf(MAP_LOOKUP_BATCH, &mut batch) } {
            Ok(_) => false,
            Err(error) if error.kind() == io::ErrorKind::NotFound => true,
            Err(error) => return Err(error),
        };
        keys.iter()
            .zip(&values)
            .take(batch.count as usize)
            .for_each(|(key, value)| visit(key, value));
        if last {
            return Ok(());
        }
        from = next;
    }
}
