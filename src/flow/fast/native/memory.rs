//! Memory that can be written at one address and executed at another.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::io;
use std::num::NonZeroUsize;
use std::ptr::NonNull;

use nix::sys::mman::{MRemapFlags, MapFlags, ProtFlags, mmap_anonymous, mprotect, mremap, munmap};

#[derive(Debug)]
struct Mapping {
    start: NonNull<c_void>,
    length: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: it is ours alone, and nothing borrows it.
        let _ = unsafe { munmap(self.start, self.length) };
    }
}

#[derive(Debug)]
pub(super) struct TwoViews {
    writable: Mapping,
    executable: Mapping,
}

impl TwoViews {
    /// It is shared anonymous memory and no memfd, whose size would count against `ulimit -f`.
    pub fn new(length: NonZeroUsize) -> io::Result<TwoViews> {
        let (protection, flags) =
            (ProtFlags::PROT_READ | ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED | MapFlags::MAP_NORESERVE);
        // SAFETY: the kernel picks both addresses, so nothing is replaced. With an old size of zero, `mremap` maps the
        // same pages once more, and leaves the first mapping as it is.
        unsafe {
            let writable = Mapping { start: mmap_anonymous(None, length, protection, flags)?, length: length.get() };
            let again = mremap(writable.start, 0, length.get(), MRemapFlags::MREMAP_MAYMOVE, None)?;
            let executable = Mapping { start: again, length: length.get() };
            mprotect(again, length.get(), ProtFlags::PROT_READ | ProtFlags::PROT_EXEC)?;
            Ok(TwoViews { writable, executable })
        }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long, and no reference is ever made into the other view.
        unsafe { std::slice::from_raw_parts_mut(self.writable.start.as_ptr().cast(), self.writable.length) }
    }

    /// Where the first byte can be executed.
    #[inline]
    pub fn address(&self) -> usize {
        self.executable.start.as_ptr() as usize
    }
}
