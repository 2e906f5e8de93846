//! A BPF array, seen as a slice.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::os::fd::AsFd;

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use bytemuck::Zeroable;
use memmap2::{MmapOptions, MmapRaw};

/// `T` is made of integers and `Word`s, so any bytes are valid. The kernel writes only `Word`s,
/// and other commands write only to slots that no selection names, under the state's lock.
pub struct Mapped<T> {
    memory: MmapRaw,
    values: PhantomData<T>,
}

impl<T: Zeroable> Mapped<T> {
    pub fn new(map: &MapData) -> Result<Self> {
        let info = map.info()?;
        // aya reuses a pinned map by its name alone.
        ensure!(
            info.value_size() as usize == size_of::<T>(),
            "the pinned map {} is not of this build's layout\n  try: limiter detach, then limiter apply",
            String::from_utf8_lossy(info.name())
        );
        let memory = MmapOptions::new()
            .len(info.max_entries() as usize * size_of::<T>())
            .map_raw(&map.fd().as_fd())
            .context("mapping a table")?;
        Ok(Self {
            memory,
            values: PhantomData,
        })
    }
}

impl<T> Deref for Mapped<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is page-aligned, holds this many values, and lives as long as
        // `self`; see the type for who else writes to it.
        unsafe {
            std::slice::from_raw_parts(
                self.memory.as_ptr().cast(),
                self.memory.len() / size_of::<T>(),
            )
        }
    }
}

impl<T> DerefMut for Mapped<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the mapping is writable.
        unsafe { std::slice::from_raw_parts_mut(self.memory.as_mut_ptr().cast(), self.len()) }
    }
}
