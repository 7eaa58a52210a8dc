//! One CPU's rings, and what their contents mean for its events.

use super::events::{Ioctls, Request, TraceEvents};
use crate::capture::ring::{Published, Rings};
use crate::capture::sys::read_tsc;
use crate::stream::{Aux, Chunk, Joint, Ring, Sideband, SidebandKind, wire};
use crate::units::{Cpu, Nanos, Thread, Tid, TraceOffset};

/// In how many passes to enable the events after a ring has filled. The kernel defers its disable, which can land
/// after our first enable.
const REENABLES: u8 = 2;

pub struct CpuDrain<E> {
    pub id: Cpu,
    rings: Rings,
    pub events: TraceEvents<E>,
    /// The thread on this CPU, as of the last side-band record.
    running: Option<Tid>,
    reenables_left: u8,
    /// Where the AUX ring was seen full, until an AUX record has been flagged to say so.
    full_at: Option<TraceOffset>,
    /// Whether the data ring was full when it last held any records.
    pub may_have_lost_records: bool,
}

impl<E: Ioctls> CpuDrain<E> {
    pub fn new(id: Cpu, rings: Rings, events: Vec<(Option<Tid>, E)>) -> CpuDrain<E> {
        CpuDrain {
            id,
            rings,
            events: TraceEvents::new(events),
            running: None,
            reenables_left: 0,
            full_at: None,
            may_have_lost_records: false,
        }
    }

    pub fn ring(&self) -> Ring {
        Ring::Cpu(self.id)
    }

    /// A record of our own making, for what the kernel does not report.
    pub fn sideband(&self, time: Nanos, kind: SidebandKind) -> Sideband {
        Sideband { time, cpu: Some(self.id), thread: Thread::UNKNOWN, kind }
    }

    /// An AUX record which says that nothing was traced since the one before.
    pub fn pause_record(&self, time: Nanos) -> Sideband {
        self.sideband(time, SidebandKind::Aux(Aux { offset: self.rings.trace_tail(), size: 0, flags: Aux::PARTIAL }))
    }

    pub fn flush(&mut self) {
        self.events.flush(self.running);
    }

    /// Enables the events if a full ring may have disabled them.
    pub fn reenable(&mut self) {
        if self.reenables_left > 0 {
            self.reenables_left -= 1;
            self.events.switch(Request::Reenable);
        }
    }

    pub fn take_chunk(&mut self) -> Option<Chunk> {
        let published = self.rings.take_trace()?;
        self.full_at = published.full_at;
        if self.full_at.is_some() {
            self.note_full_ring();
        } else if self.events.count() == 1 {
            // Like perf, enable it in case it was disabled without a sign. For many events that costs too much.
            self.reenables_left = REENABLES;
        }
        Some(self.chunk(published))
    }

    /// The events must be disabled.
    pub fn take_snapshot(&self) -> Option<Chunk> {
        self.rings.take_snapshot().map(|published| self.chunk(published))
    }

    fn chunk(&self, Published { offset, bytes, .. }: Published) -> Chunk {
        Chunk { ring: self.ring(), offset, reference: Some(read_tsc()), bytes, joint: Joint::Continues }
    }

    fn note_full_ring(&mut self) {
        self.events.note_full_ring();
        self.reenables_left = REENABLES;
    }

    /// Appends the data ring's records. Wherever the AUX ring was full, an AUX record says TRUNCATED.
    pub fn take_records(&mut self, sidebands: &mut Vec<Sideband>, now: Nanos) {
        let bytes = self.rings.take_records();
        if !bytes.is_empty() {
            self.may_have_lost_records = self.rings.is_filled_by(bytes.len());
        }
        for mut sideband in wire::decode_ring(&bytes) {
            match &mut sideband.kind {
                SidebandKind::Switch { out: false, .. } | SidebandKind::TraceStart(_) => {
                    self.running = Some(sideband.thread.tid)
                }
                SidebandKind::Switch { out: true, .. } => self.running = None,
                SidebandKind::Aux(aux) => {
                    if self.full_at.take_if(|full_at| *full_at == aux.end()).is_some() {
                        aux.flags |= Aux::TRUNCATED;
                    }
                    if aux.has(Aux::TRUNCATED) {
                        self.note_full_ring();
                    }
                }
                _ => {}
            }
            sidebands.push(sideband);
        }
        // The record for that range went out in an earlier pass, or was lost.
        if let Some(offset) = self.full_at.take() {
            sidebands.push(self.sideband(now, SidebandKind::Aux(Aux { offset, size: 0, flags: Aux::TRUNCATED })));
        }
    }
}
