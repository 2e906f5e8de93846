//! Zeroed memory that costs nothing until it is written, so that an idle rule's table is free.

#![expect(unsafe_code, reason = "no safe call lends mapped memory as atomics")]

use std::io;
use std::marker::PhantomData;
use std::ops::Deref;

use bytemuck::Zeroable;
use memmap2::{MmapOptions, MmapRaw};

/// Above this, misses in the TLB cost a lookup more than the table itself does.
const WANTS_HUGE_PAGES: usize = 8 << 20;
const SMALLEST_PAGE: usize = 4096;

pub(super) struct Pages<T> {
    map: MmapRaw,
    len: usize,
    items: PhantomData<T>,
}

impl<T: Zeroable> Pages<T> {
    pub fn new(len: usize) -> io::Result<Self> {
        const { assert!(align_of::<T>() <= SMALLEST_PAGE) };
        let bytes = len.checked_mul(size_of::<T>());
        let bytes = bytes.ok_or(io::ErrorKind::OutOfMemory)?;
        let map = MmapOptions::new().len(bytes).map_anon()?;
        Ok(Self {
            map: map.into(),
            len,
            items: PhantomData,
        })
    }

    /// For items that lie close together. One write makes a whole huge page resident.
    pub fn prefer_huge_pages(self) -> Self {
        #[cfg(target_os = "linux")]
        if self.map.len() > WANTS_HUGE_PAGES {
            // A kernel without huge pages declines, and the table works all the same.
            let _ = self.map.advise(memmap2::Advice::HugePage);
        }
        self
    }
}

impl<T: Zeroable> Deref for Pages<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the mapping is private, writable, page-aligned, holds `len` items and lives as
        // long as `self`. It began as zeros, which are a valid `T`, and is only ever lent as `T`.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.len) }
    }
}
