//! The rings that an event shares with the kernel.
//!
//! The kernel writes to this memory at any time, so no ordinary reference to it is ever made:
//! control fields are atomics, and bytes are copied out of the range that the kernel has given up.
#![allow(unsafe_code)]

use std::io;
use std::mem::offset_of;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, fence};

use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use perf_event_open_sys::bindings::perf_event_mmap_page as Page;

use super::sys::{PerfEvent, logged};
use crate::host::Refusal;
use crate::pt::clock::Conversion;
use crate::units::TraceOffset;

pub const PAGE_SIZE: usize = 4096;

/// What one read of the AUX ring found.
#[derive(Debug)]
pub struct Published {
    pub offset: TraceOffset,
    /// Empty if the kernel has overwritten them.
    pub bytes: Vec<u8>,
    /// Where the ring was full, if it was. The kernel then disables the event, not always with a record.
    pub full_at: Option<TraceOffset>,
}

#[derive(Debug)]
pub struct Rings {
    /// The control page, followed by the data ring, which holds side-band records.
    data: MmapRaw,
    aux: Option<MmapRaw>,
    /// Up to where the trace has been taken. The tail that the kernel sees lags by up to a page.
    taken: TraceOffset,
}

impl Rings {
    /// Both sizes are powers of two, and a page or more.
    pub fn map(
        event: &PerfEvent,
        data_size: usize,
        aux_size: Option<usize>,
        overwrites: bool,
    ) -> Result<Rings, Refusal> {
        let fd = event.as_fd().as_raw_fd();
        let refusal = |error: io::Error| Refusal::Map(Errno::from_raw(error.raw_os_error().unwrap_or(0)));
        let data = MmapOptions::new().len(PAGE_SIZE + data_size).map_raw(fd);
        let data = logged(format_args!("mmap data ring {event} size={data_size}"), data).map_err(refusal)?;
        let mut rings = Rings { data, aux: None, taken: TraceOffset(0) };
        if let Some(size) = aux_size {
            let offset = rings.data.len() as u64;
            rings.word(offset_of!(Page, aux_offset)).store(offset, Ordering::Relaxed);
            rings.word(offset_of!(Page, aux_size)).store(size as u64, Ordering::Relaxed);
            // A writable mapping tells the kernel not to overwrite what we have yet to read.
            let mut options = MmapOptions::new();
            options.offset(offset).len(size);
            let aux = if overwrites { options.map_raw_read_only(fd) } else { options.map_raw(fd) };
            let aux = logged(format_args!("mmap AUX ring {event} size={size} overwrites={overwrites}"), aux);
            rings.aux = Some(aux.map_err(refusal)?);
        }
        Ok(rings)
    }

    /// Rings in plain memory, in which `records` and `trace` have been published.
    #[cfg(test)]
    pub fn holding(records: &[u8], trace: &[u8], aux_size: usize) -> Rings {
        let area = |size: usize, offset: usize, bytes: &[u8]| {
            let mut area = memmap2::MmapMut::map_anon(size).unwrap();
            area[offset..][..bytes.len()].copy_from_slice(bytes);
            MmapRaw::from(area)
        };
        let data = area(4 * PAGE_SIZE, PAGE_SIZE, records);
        let aux = Some(area(aux_size, 0, &trace[..trace.len().min(aux_size)]));
        let rings = Rings { data, aux, taken: TraceOffset(0) };
        rings.word(offset_of!(Page, data_head)).store(records.len() as u64, Ordering::Relaxed);
        rings.word(offset_of!(Page, aux_head)).store(trace.len() as u64, Ordering::Relaxed);
        rings
    }

    /// The control field at `offset`, as the atomic integer `A`.
    fn field<A: Sync>(&self, offset: usize) -> &A {
        assert!(offset + size_of::<A>() <= PAGE_SIZE && offset.is_multiple_of(align_of::<A>()));
        // SAFETY: the field is aligned and lies in the control page, which lives as long as `self`.
        // `A` is an atomic integer, for which any bits are valid and concurrent writes are expected.
        unsafe { &*self.data.as_ptr().add(offset).cast::<A>() }
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        self.field(offset)
    }

    /// The contents of an AUX ring in overwrite mode, the oldest byte first. Its events must be disabled.
    pub fn take_snapshot(&self) -> Option<Published> {
        let aux = self.aux.as_ref()?;
        let head = self.word(offset_of!(Page, aux_head)).load(Ordering::Acquire) % aux.len() as u64;
        let mut bytes = copy(aux, 0, head, aux.len());
        // The kernel does not say whether the ring has wrapped. If not, the bytes beyond the head are still zero.
        let unused = aux.len() - head as usize;
        let has_wrapped = bytes[..unused].iter().any(|&byte| byte != 0);
        bytes.drain(..if has_wrapped { 0 } else { unused });
        (!bytes.is_empty()).then_some(Published {
            offset: TraceOffset(if has_wrapped { head + 8 } else { 0 }),
            bytes,
            full_at: None,
        })
    }

    /// Whole records, in the order in which they were written.
    pub fn take_records(&self) -> Vec<u8> {
        let tail = self.word(offset_of!(Page, data_tail));
        let end = self.word(offset_of!(Page, data_head)).load(Ordering::Acquire);
        let start = tail.load(Ordering::Relaxed);
        let bytes = copy(&self.data, PAGE_SIZE, start, end.wrapping_sub(start) as usize);
        tail.store(end, Ordering::SeqCst);
        bytes
    }

    /// Whether `records` bytes leave the data ring too full for the largest record, an MMAP2 with a long path.
    pub fn is_filled_by(&self, records: usize) -> bool {
        records + libc::PATH_MAX as usize + 256 > self.data.len() - PAGE_SIZE
    }

    /// Up to where the trace has been taken.
    pub fn trace_tail(&self) -> TraceOffset {
        self.taken
    }

    /// `None` if no trace has been published since the last call.
    pub fn take_trace(&mut self) -> Option<Published> {
        let aux = self.aux.as_ref()?;
        let size = aux.len() as u64;
        let head = self.word(offset_of!(Page, aux_head));
        let offset = self.taken;
        let end = head.load(Ordering::Acquire);
        let length = end.wrapping_sub(offset.0);
        if length == 0 {
            return None;
        }
        // A head that has lapped us is still moving, so none of the ring can be trusted.
        let is_overwritten = length > size;
        let bytes = if is_overwritten { Vec::new() } else { copy(aux, 0, offset.0, length as usize) };
        // Linux's driver rounds the head and the free space down to pages separately, to place its stop marker. With a
        // tail inside a page, it can put the marker behind the head, and then overwrites trace that has not been read.
        let old_tail = self.word(offset_of!(Page, aux_tail)).swap(end - end % PAGE_SIZE as u64, Ordering::SeqCst);
        // Until the tail moved, the kernel could go on filling the ring.
        let latest = if is_overwritten { end } else { head.load(Ordering::SeqCst) };
        let full_at = (latest.wrapping_sub(old_tail) >= size - 1).then_some(TraceOffset(latest));
        self.taken = TraceOffset(end);
        Some(Published { offset, bytes, full_at })
    }

    /// `None` where the kernel's clock does not follow the time-stamp counter.
    pub fn conversion(&self) -> Option<Conversion> {
        const CAP_USER_TIME_ZERO: u64 = 1 << 4;
        let sequence: &AtomicU32 = self.field(offset_of!(Page, lock));
        loop {
            let before = sequence.load(Ordering::Acquire);
            let capabilities = self.word(offset_of!(Page, __bindgen_anon_1)).load(Ordering::Relaxed);
            let shift = self.field::<AtomicU16>(offset_of!(Page, time_shift)).load(Ordering::Relaxed);
            let mult = self.field::<AtomicU32>(offset_of!(Page, time_mult)).load(Ordering::Relaxed);
            let zero = self.word(offset_of!(Page, time_zero)).load(Ordering::Relaxed);
            fence(Ordering::Acquire);
            if before.is_multiple_of(2) && before == sequence.load(Ordering::Relaxed) {
                return Conversion::new(shift.into(), mult.into(), zero)
                    .filter(|_| capabilities & CAP_USER_TIME_ZERO != 0);
            }
        }
    }
}

/// `length` bytes from position `start` of a ring that begins `skip` bytes into `area`.
fn copy(area: &MmapRaw, skip: usize, start: u64, length: usize) -> Vec<u8> {
    let size = area.len() - skip;
    let first = start as usize % size;
    let length = length.min(size);
    let before_wrap = length.min(size - first);
    let mut bytes = Vec::<u8>::with_capacity(length);
    // SAFETY: both source ranges lie within the ring, and the kernel leaves them alone until the tail
    // moves or the event is enabled. Together they initialise the `length` bytes that `bytes` has room for.
    unsafe {
        let ring = area.as_ptr().add(skip);
        ring.add(first).copy_to_nonoverlapping(bytes.as_mut_ptr(), before_wrap);
        ring.copy_to_nonoverlapping(bytes.as_mut_ptr().add(before_wrap), length - before_wrap);
        bytes.set_len(length);
    }
    bytes
}
