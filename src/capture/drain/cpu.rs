//! One CPU's rings, and what their contents mean for its events.
//!
//! When the AUX ring is found full:
//! 1. the AUX record that reaches that place is flagged TRUNCATED, since the kernel does not always do so;
//! 2. the events are disabled, which brings them all to one state, and then enabled in each of the next passes;
//! 3. from then on, a thread's event is enabled again whenever the thread has left the CPU.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use nix::sched::{CpuSet, sched_setaffinity};

use super::events::{Ioctls, Request, TraceEvents};
use super::flushes::Flushing;
use super::window::RetainedWindow;
use crate::capture::pool::Pool;
use crate::capture::ring::{Published, Rings};
use crate::capture::sys::read_tsc;
use crate::stream::{Aux, Chunk, Joint, Ring, Sideband, SidebandKind, wire};
use crate::units::{Cpu, Nanos, Thread, Tid, TraceOffset};

/// In how many passes to enable the events after a ring has filled. The kernel defers its disable, which can land
/// after our first enable.
const REENABLES: u8 = 2;

/// For how long after a full ring the threads are watched closely.
const CLOSE_WATCH: Duration = Duration::from_secs(10);

pub struct CpuDrain<E> {
    pub id: Cpu,
    rings: Rings,
    pub events: TraceEvents<E>,
    /// The thread on this CPU, as of the last side-band record.
    running: Option<Thread>,
    pub flushing: Flushing,
    reenables_left: u8,
    /// Whether the AUX ring has been full since the events were last restarted.
    needs_restart: bool,
    last_full: Option<Instant>,
    /// The threads that have left the CPU since their events were last enabled, once the ring has been full.
    ///
    /// A thread that meets a full ring has its event marked. The kernel disables it when that thread next leaves the
    /// CPU with the event on, however much later that is, and writes no record.
    switched_out: BTreeSet<Tid>,
    /// Records that were read between two passes.
    read_early: Vec<Sideband>,
    /// Where the AUX ring was seen full, until an AUX record has been flagged to say so.
    full_at: Option<TraceOffset>,
    /// Whether the data ring was full when it last held any records.
    pub may_have_lost_records: bool,
    /// Whether the AUX ring has been full since this was last cleared.
    pub was_full: bool,
    /// `None` unless trace is left in the ring.
    window: Option<RetainedWindow>,
}

impl<E: Ioctls> CpuDrain<E> {
    pub fn new(id: Cpu, rings: Rings, events: Vec<(Option<Tid>, E)>) -> CpuDrain<E> {
        CpuDrain {
            id,
            rings,
            events: TraceEvents::new(events),
            running: None,
            flushing: Flushing::default(),
            reenables_left: 0,
            needs_restart: false,
            last_full: None,
            switched_out: BTreeSet::new(),
            read_early: Vec::new(),
            full_at: None,
            may_have_lost_records: false,
            was_full: false,
            window: None,
        }
    }

    /// From now on, only the retained window releases the ring's trace.
    pub fn retain(&mut self, now: Nanos) {
        self.window =
            (self.rings.aux_size() != 0).then(|| RetainedWindow::new(self.ring(), &self.rings, self.running, now));
    }

    pub fn window(&mut self) -> Option<(&mut RetainedWindow, &mut Rings)> {
        Some((self.window.as_mut()?, &mut self.rings))
    }

    pub fn is_filling(&self) -> bool {
        self.rings.is_filling()
    }

    /// See [`RetainedWindow::lacks`].
    pub fn lacks(&self, is_wanted: impl Fn(&Thread) -> bool, time: Nanos) -> bool {
        self.window.as_ref().is_some_and(|window| window.lacks(&self.rings, is_wanted, time))
    }

    /// Has the running thread publish its trace without losing any. No flush reaches an inherited event, but it
    /// publishes when its thread leaves the CPU. So a thread of ours asks for that CPU.
    pub fn publish(&mut self) {
        self.read_records();
        self.flushing.is_due = true;
        let mut cpu = CpuSet::new();
        if self.running.is_some_and(|thread| self.events.is_inherited_by(thread.tid))
            && cpu.set(self.id.0 as usize).is_ok()
        {
            let _ = std::thread::Builder::new().spawn(move || sched_setaffinity(nix::unistd::Pid::from_raw(0), &cpu));
        }
    }

    /// Publishes all trace, at the price of a small gap.
    pub fn restart(&mut self) {
        self.needs_restart = true;
        self.reenables_left = self.reenables_left.max(1);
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

    pub fn is_busy(&self) -> bool {
        self.running.is_some_and(|thread| thread.tid != Tid(0))
    }

    /// The event to flush, if that is due. A thread's own event has published all as the thread left the CPU.
    pub fn take_flush(&mut self) -> Option<Arc<E>> {
        if !self.flushing.is_due {
            return None;
        }
        let event = match self.events.follows_threads() {
            true => self.running.and_then(|thread| self.events.of(Some(thread.tid))),
            false => self.events.of(None),
        };
        self.flushing.begin(event.is_some());
        event
    }

    /// Enables the events if a full ring may have disabled them. False if there was nothing to do.
    pub fn reenable(&mut self) -> bool {
        if std::mem::take(&mut self.needs_restart) {
            self.halt();
        }
        let is_due = self.reenables_left > 0;
        if is_due {
            self.reenables_left -= 1;
            self.events.switch(Request::Reenable);
            self.switched_out.clear();
        }
        is_due
    }

    /// Enables the events that the kernel may have disabled as their threads left the CPU. False if there are none.
    pub fn reenable_switched_out(&mut self) -> bool {
        let threads = std::mem::take(&mut self.switched_out);
        if !threads.is_empty() {
            self.events.reenable_those_of(&threads);
        }
        !threads.is_empty()
    }

    /// A full ring can leave an event stopped but enabled, which an enable does not mend. So it is disabled first.
    fn halt(&mut self) {
        self.events.halt();
        self.read_records();
        // If the kernel had restarted an event by itself, its trace breaks off here once more.
        let mut latest_first = self.read_early.iter_mut().rev().map(|sideband| &mut sideband.kind);
        if let Some(SidebandKind::Aux(aux)) = latest_first.find(|kind| matches!(kind, SidebandKind::Aux(_))) {
            aux.flags |= Aux::TRUNCATED;
        }
    }

    /// Whether a thread that leaves the CPU may well need its event enabled before it comes back.
    pub fn needs_close_watch(&self) -> bool {
        self.events.follows_threads() && self.last_full.is_some_and(|time| time.elapsed() < CLOSE_WATCH)
    }

    /// Without a `pool`, nothing is copied.
    pub fn take_chunk(&mut self, pool: Option<&mut Pool>) -> Option<Chunk> {
        let range = self.rings.take_range();
        let published = range.clone().zip(pool).and_then(|(range, pool)| {
            Some(Published { offset: range.start, bytes: self.rings.copy_trace(range, pool)? })
        });
        if let Some(range) = range.filter(|_| self.window.is_none()) {
            self.rings.release(range.end);
        }
        if let Some(full_at) = self.rings.take_full_at() {
            self.full_at = Some(full_at);
            self.note_full_ring();
        }
        published.map(|published| self.chunk(published))
    }

    /// The events must be disabled.
    pub fn take_snapshot(&self) -> Option<Chunk> {
        self.rings.take_snapshot().map(|published| self.chunk(published))
    }

    fn chunk(&self, Published { offset, bytes }: Published) -> Chunk {
        Chunk { ring: self.ring(), offset, reference: Some(read_tsc()), bytes, joint: Joint::Continues, in_file: None }
    }

    fn note_full_ring(&mut self) {
        self.events.note_full_ring();
        self.was_full = true;
        self.needs_restart = true;
        self.last_full = Some(Instant::now());
        self.reenables_left = REENABLES;
    }

    /// Appends the data ring's records. Wherever the AUX ring was full, an AUX record says TRUNCATED.
    pub fn take_records(&mut self, sidebands: &mut Vec<Sideband>, now: Nanos) {
        if let Some(full_at) = self.full_at {
            self.flag_early_record(full_at);
        }
        self.read_records();
        // The record for that range went out in an earlier pass, or was lost.
        if let Some(offset) = self.full_at.take() {
            let aux = Aux { offset, size: 0, flags: Aux::TRUNCATED };
            self.read_early.push(self.sideband(now, SidebandKind::Aux(aux)));
        }
        if let Some(window) = &mut self.window {
            self.read_early.iter().for_each(|sideband| window.observe(sideband));
        }
        sidebands.append(&mut self.read_early);
    }

    fn flag_early_record(&mut self, full_at: TraceOffset) {
        for sideband in &mut self.read_early {
            if let SidebandKind::Aux(aux) = &mut sideband.kind
                && aux.end() == full_at
            {
                aux.flags |= Aux::TRUNCATED;
                self.full_at = None;
            }
        }
    }

    pub fn read_records(&mut self) {
        let bytes = self.rings.take_records();
        if !bytes.is_empty() {
            self.may_have_lost_records = self.rings.is_filled_by(bytes.len());
        }
        for mut sideband in wire::decode_ring(&bytes) {
            self.flushing.observe(sideband.thread, &sideband.kind);
            match &mut sideband.kind {
                SidebandKind::Switch { out: false, .. } | SidebandKind::TraceStart(_) => {
                    self.running = Some(sideband.thread);
                }
                SidebandKind::Switch { out: true, .. } => {
                    self.running = None;
                    if self.last_full.is_some() {
                        self.switched_out.insert(sideband.thread.tid);
                    }
                }
                SidebandKind::Exit(thread) => drop(self.running.take_if(|running| running.tid == thread.tid)),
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
            if self.window.is_none() || !self.join_to_last(&sideband) {
                self.read_early.push(sideband);
            }
        }
    }

    /// Trace may be retained for hours, so plain AUX records that come in a row are joined.
    fn join_to_last(&mut self, sideband: &Sideband) -> bool {
        let (Some(Sideband { kind: SidebandKind::Aux(last), time, .. }), SidebandKind::Aux(aux)) =
            (self.read_early.last_mut(), &sideband.kind)
        else {
            return false;
        };
        let joins = last.flags | aux.flags == 0 && last.end() == aux.offset;
        if joins {
            last.size += aux.size;
            *time = sideband.time;
        }
        joins
    }
}
