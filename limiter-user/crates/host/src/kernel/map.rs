//! A map whose shape has been checked against the types that read it.
#![allow(unsafe_code)]

use std::{
    io,
    marker::PhantomData,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    path::Path,
    ptr::NonNull,
};

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use bytemuck::Pod;
use limiter_common::word::Word;

use super::sys;

pub const MMAPABLE: u32 = 1 << 10;
/// Lets arrays of different lengths go into one map of maps.
pub const INNER: u32 = 1 << 12;

/// Never a per-CPU map, whose values are larger than their stated size.
pub struct Map<K, V> {
    data: MapData,
    capacity: u32,
    types: PhantomData<(K, V)>,
}

impl<K: Pod, V: Pod> Map<K, V> {
    pub fn new(data: MapData) -> Result<Self> {
        use aya::maps::MapType::{Array, ArrayOfMaps, LruHash, ProgramArray};
        let info = data.info()?;
        let found = (info.key_size() as usize, info.value_size() as usize);
        let expected = (size_of::<K>(), size_of::<V>());
        ensure!(
            found == expected
                && matches!(info.map_type()?, Array | ArrayOfMaps | LruHash | ProgramArray),
            "it is not the map that this version of limiter expects; `limiter detach` removes it"
        );
        Ok(Self { data, capacity: info.max_entries(), types: PhantomData })
    }

    pub fn open(path: &Path) -> Result<Self> {
        let open = || Self::new(MapData::from_fd(sys::open(path)?)?);
        open().with_context(|| format!("cannot use the pinned map {}", path.display()))
    }

    pub fn pin(&self, path: &Path) -> Result<()> {
        sys::pin(self.as_fd(), path).with_context(|| format!("cannot pin {}", path.display()))
    }

    pub fn capacity(&self) -> u32 {
        self.capacity
    }

    /// Boxed, since some values are larger than a stack.
    pub fn get(&self, key: K) -> io::Result<Option<Box<V>>> {
        let mut value = bytemuck::zeroed_box();
        // SAFETY: `new` checked the sizes.
        found(unsafe { sys::lookup(self.as_fd(), &key, &mut *value) })
            .map(|found| found.then_some(value))
    }

    pub fn set(&self, key: K, value: &V) -> io::Result<()> {
        // SAFETY: `new` checked the sizes.
        unsafe { sys::update(self.as_fd(), &key, value) }
    }

    pub fn remove(&self, key: K) -> io::Result<bool> {
        // SAFETY: `new` checked the sizes.
        found(unsafe { sys::delete(self.as_fd(), &key) })
    }

    pub fn scan(&self, visit: impl FnMut(&K, &V)) -> io::Result<()> {
        // SAFETY: `new` checked the sizes.
        unsafe { sys::scan(self.as_fd(), visit) }
    }
}

impl<V: Pod> Map<u32, V> {
    pub fn array(name: &str, length: u32, flags: u32) -> Result<Self> {
        const ARRAY: u32 = 2;
        let shape = aya_obj::Map::new_from_params(ARRAY, 4, size_of::<V>() as u32, length, flags);
        Self::new(MapData::create(shape, name, None)?)
    }

    /// The value of an array of one.
    pub fn only(&self) -> Result<Box<V>> {
        self.get(0)?.context("an array is empty")
    }

    /// All of an [`MMAPABLE`] array, shared with the kernel.
    pub fn words(&self) -> io::Result<Words> {
        let bytes = self.capacity as usize * size_of::<V>();
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping, at an address that the kernel picks.
        let start = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                bytes,
                protection,
                libc::MAP_SHARED,
                self.as_fd().as_raw_fd(),
                0,
            )
        };
        match NonNull::new(start.cast()).filter(|_| start != libc::MAP_FAILED) {
            Some(start) => {
                Ok(Words(NonNull::slice_from_raw_parts(start, bytes / size_of::<Word>())))
            }
            None => Err(io::Error::last_os_error()),
        }
    }
}

impl<K, V> AsFd for Map<K, V> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.data.fd().as_fd()
    }
}

fn found(result: io::Result<()>) -> io::Result<bool> {
    match result {
        Ok(()) => Ok(true),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(false),
        Err(error) => Err(error),
    }
}

/// An array's memory, which the program may write at any moment.
pub struct Words(NonNull<[Word]>);

// SAFETY: it gives access to atomics alone.
unsafe impl Send for Words {}
// SAFETY: as above.
unsafe impl Sync for Words {}

impl Words {
    /// Copies a value out from this many bytes in.
    pub fn read<T: Pod>(&self, offset: usize) -> T {
        let mut value = T::zeroed();
        for (bytes, word) in
            bytemuck::bytes_of_mut(&mut value).chunks_exact_mut(8).zip(&self[offset / 8..])
        {
            bytes.copy_from_slice(&word.load().to_ne_bytes());
        }
        value
    }

    pub fn write<T: Pod>(&self, offset: usize, values: &[T]) {
        for (bytes, word) in
            bytemuck::cast_slice::<T, u8>(values).as_chunks().0.iter().zip(&self[offset / 8..])
        {
            word.store(u64::from_ne_bytes(*bytes));
        }
    }
}

impl Deref for Words {
    type Target = [Word];

    fn deref(&self) -> &[Word] {
        // SAFETY: the mapping is page-aligned and lasts until `drop`, and any bits are a `Word`.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for Words {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `words` made, and no borrow of it is left.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len() * size_of::<Word>()) };
    }
}
