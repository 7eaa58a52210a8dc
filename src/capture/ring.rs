//! The rings that an event shares with the kernel.
//!
//! The kernel writes to this memory at any time, so no ordinary reference to it is ever made:
//! control fields are atomics, and bytes are copied out of the range that the kernel has given up.
#![allow(unsafe_code)]

use std::mem::{MaybeUninit, offset_of};
use std::ops::Range;
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering, fence};

use bytes::{Bytes, BytesMut};
use memmap2::{MmapOptions, MmapRaw};
use perf_event_open_sys::bindings::perf_event_mmap_page as Page;

use super::pool::Pool;
use super::sys::{PerfEvent, errno_of};
use crate::host::Refusal;
pub use crate::privilege::sys::PAGE_SIZE;
use crate::privilege::sys::{RingSizes, logged, map_rings};
use crate::privilege::{self, Lease, Request};
use crate::pt::clock::Conversion;
use crate::units::TraceOffset;

/// What one read of the AUX ring found.
#[derive(Debug)]
pub struct Published {
    pub offset: TraceOffset,
    pub bytes: Bytes,
}

#[derive(Debug)]
pub struct Rings {
    /// The control page, followed by the data ring, which holds side-band records.
    data: MmapRaw,
    aux: Option<MmapRaw>,
    /// Up to where the trace has been taken. The tail that the kernel sees lags by up to a page.
    taken: TraceOffset,
    /// Where the ring was last found full, and whether that is news.
    full_at: Option<(TraceOffset, bool)>,
    /// The broker's mapping, which pays for the locked memory. It comes last, so that it is dropped after ours.
    _lease: Option<Lease>,
}

impl Rings {
    /// Both sizes are powers of two, and a page or more.
    pub fn map(
        event: &PerfEvent,
        data_size: usize,
        aux_size: Option<usize>,
        overwrites: bool,
    ) -> Result<Rings, Refusal> {
        let sizes = RingSizes { data: data_size, aux: aux_size, overwrites };
        let map = || {
            let allocated =
                privilege::broker_pid().map(|_| privilege::ask(&Request::MapRings(sizes), Some(event.as_fd())));
            let lease = allocated.transpose()?.as_ref().map(Lease::of);
            let (data, aux) = map_rings(event.as_fd(), sizes, MmapOptions::new().populate())?;
            Ok(Rings { data, aux, taken: TraceOffset(0), full_at: None, _lease: lease })
        };
        logged(format_args!("mmap rings {event} {sizes:?}"), map()).map_err(|error| Refusal::Map(errno_of(error)))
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
        let rings = Rings { data, aux, taken: TraceOffset(0), full_at: None, _lease: None };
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
        let mut bytes = BytesMut::new();
        copy(aux, 0, head, aux.len(), &mut bytes);
        // The kernel does not say whether the ring has wrapped. If not, the bytes beyond the head are still zero.
        let unused = aux.len() - head as usize;
        let has_wrapped = bytes[..unused].iter().any(|&byte| byte != 0);
        let bytes = bytes.freeze().split_off(if has_wrapped { 0 } else { unused });
        let offset = TraceOffset(if has_wrapped { head + 8 } else { 0 });
        (!bytes.is_empty()).then_some(Published { offset, bytes })
    }

    /// Whole records, in the order in which they were written.
    pub fn take_records(&self) -> BytesMut {
        let tail = self.word(offset_of!(Page, data_tail));
        let end = self.word(offset_of!(Page, data_head)).load(Ordering::Acquire);
        let start = tail.load(Ordering::Relaxed);
        let mut bytes = BytesMut::new();
        if end != start {
            copy(&self.data, PAGE_SIZE, start, end.wrapping_sub(start) as usize, &mut bytes);
            tail.store(end, Ordering::SeqCst);
        }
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

    /// Up to where the trace has been published.
    pub fn trace_head(&self) -> TraceOffset {
        TraceOffset(self.word(offset_of!(Page, aux_head)).load(Ordering::SeqCst))
    }

    /// Whether a quarter of either ring has been published and not taken.
    pub fn is_filling(&self) -> bool {
        let load = |offset| self.word(offset).load(Ordering::Relaxed);
        let records = load(offset_of!(Page, data_head)).wrapping_sub(load(offset_of!(Page, data_tail)));
        let trace = load(offset_of!(Page, aux_head)).wrapping_sub(self.taken.0);
        4 * records >= (self.data.len() - PAGE_SIZE) as u64 || (trace != 0 && 4 * trace >= self.aux_size())
    }

    pub fn aux_size(&self) -> u64 {
        self.aux.as_ref().map_or(0, |aux| aux.len() as u64)
    }

    /// The trace that has been published since the last call, if any. It stays in the ring until it is released.
    pub fn take_range(&mut self) -> Option<Range<TraceOffset>> {
        let range = self.taken..self.aux.as_ref().map(|_| self.trace_head()).filter(|&head| head != self.taken)?;
        self.taken = range.end;
        Some(range)
    }

    /// `None` unless all of `range` is in the ring.
    pub fn copy_trace(&self, range: Range<TraceOffset>, pool: &mut Pool) -> Option<Bytes> {
        let (aux, length) = (self.aux_with(&range)?, (range.end.0 - range.start.0) as usize);
        Some(pool.chunk(length, |slab| copy(aux, 0, range.start.0, length, slab)))
    }

    /// As [`Rings::copy_trace`], for bytes that are kept for long, and so must not hold on to a slab.
    pub fn save_trace(&self, range: Range<TraceOffset>) -> Option<Bytes> {
        let mut bytes = BytesMut::new();
        copy(self.aux_with(&range)?, 0, range.start.0, (range.end.0 - range.start.0) as usize, &mut bytes);
        Some(bytes.freeze())
    }

    /// A head that has lapped `range` is still moving, so none of the ring can be trusted.
    fn aux_with(&self, range: &Range<TraceOffset>) -> Option<&MmapRaw> {
        let head = self.trace_head();
        self.aux.as_ref().filter(|_| range.end <= head && head.0.wrapping_sub(range.start.0) <= self.aux_size())
    }

    /// Lets the kernel overwrite the trace before `end`.
    pub fn release(&mut self, TraceOffset(end): TraceOffset) {
        // Linux's driver rounds the head and the free space down to pages separately, to place its stop marker. With a
        // tail inside a page, it can put the marker behind the head, and then overwrites trace that has not been read.
        let old_tail = self.word(offset_of!(Page, aux_tail)).swap(end - end % PAGE_SIZE as u64, Ordering::SeqCst);
        // Until the tail moved, the kernel could go on filling the ring.
        let is_lapped = end.wrapping_sub(old_tail) > self.aux_size() + PAGE_SIZE as u64;
        self.check_room(old_tail, if is_lapped { TraceOffset(end) } else { self.trace_head() });
    }

    fn check_room(&mut self, tail: u64, head: TraceOffset) {
        if head.0.wrapping_sub(tail) >= self.aux_size() - 1 && self.full_at.is_none_or(|(known, _)| known != head) {
            self.full_at = Some((head, true));
        }
    }

    /// Where the ring has been full since the last call. The kernel then disables the event, not always with a record.
    pub fn take_full_at(&mut self) -> Option<TraceOffset> {
        if self.aux.is_some() {
            self.check_room(self.word(offset_of!(Page, aux_tail)).load(Ordering::Relaxed), self.taken);
        }
        let (at, is_new) = self.full_at.as_mut()?;
        std::mem::take(is_new).then_some(*at)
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

/// Appends `length` bytes from position `start` of a ring that begins `skip` bytes into `area`.
fn copy(area: &MmapRaw, skip: usize, start: u64, length: usize, out: &mut BytesMut) {
    let size = area.len() - skip;
    let first = start as usize % size;
    let length = length.min(size);
    let before_wrap = length.min(size - first);
    out.reserve(length);
    let room: &mut [MaybeUninit<u8>] = &mut out.spare_capacity_mut()[..length];
    // SAFETY: both source ranges lie within the ring, and the kernel leaves them alone until the tail
    // moves or the event is enabled. Together they initialise the `length` bytes of `room`.
    unsafe {
        let (ring, room) = (area.as_ptr().add(skip), room.as_mut_ptr().cast::<u8>());
        ring.add(first).copy_to_nonoverlapping(room, before_wrap);
        ring.copy_to_nonoverlapping(room.add(before_wrap), length - before_wrap);
        out.set_len(out.len() + length);
    }
}
