//! One CPU's rings and events.

use std::os::fd::AsFd;
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::capture::events::CpuEvents;
use crate::capture::ring::Published;
use crate::capture::sys::{PerfEvent, read_tsc};
use crate::stream::{Aux, Chunk, Joint, Ring, Sideband, SidebandKind, wire};
use crate::units::{Nanos, Thread, Tid, TraceOffset};

/// Sleeps until a ring wants draining. True if every traced thread has exited.
pub fn wait(cpus: &mut [CpuDrain], timeout: Duration) -> bool {
    let mut watched: Vec<&mut CpuDrain> =
        cpus.iter_mut().filter(|cpu| cpu.watched < cpu.events.trackers.len()).collect();
    let mut fds: Vec<PollFd<'_>> =
        watched.iter().map(|cpu| PollFd::new(cpu.events.trackers[cpu.watched].as_fd(), PollFlags::POLLIN)).collect();
    // Being interrupted only makes the next pass come sooner.
    let _ = poll(&mut fds, PollTimeout::try_from(timeout).unwrap_or(PollTimeout::ZERO));
    let hung_up: Vec<bool> =
        fds.iter().map(|fd| fd.revents().is_some_and(|events| events.contains(PollFlags::POLLHUP))).collect();
    for (cpu, hung_up) in watched.iter_mut().zip(hung_up) {
        cpu.watched += usize::from(hung_up);
    }
    cpus.iter().all(|cpu| cpu.watched == cpu.events.trackers.len())
}

/// A station and the state of its draining.
pub struct CpuDrain {
    pub events: CpuEvents,
    /// Which tracker is polled. Any will do while its thread, or one that inherited it, lives.
    watched: usize,
    running: Option<Tid>,
    /// For how many more passes to enable the trace. A full ring disables it, possibly after we have enabled it.
    revivals: u8,
    /// Where the ring was seen full, until a record says so too.
    full_at: Option<TraceOffset>,
    /// Whether the ring of records was full when it last held any.
    pub may_have_lost: bool,
}

impl CpuDrain {
    pub fn new(events: CpuEvents) -> CpuDrain {
        CpuDrain { events, watched: 0, running: None, revivals: 0, full_at: None, may_have_lost: false }
    }

    pub fn sideband(&self, time: Nanos, kind: SidebandKind) -> Sideband {
        Sideband { time, cpu: Some(self.events.cpu), thread: Thread::UNKNOWN, kind }
    }

    pub fn traces(&self) -> impl Iterator<Item = &PerfEvent> {
        self.events.traces.iter().map(|(_, trace)| trace)
    }

    /// Of several threads' events, only that of the one on the CPU has anything unpublished.
    pub fn flush(&self) {
        let traces = &self.events.traces;
        if let Some((_, trace)) = traces.iter().find(|(thread, _)| traces.len() == 1 || *thread == self.running) {
            // It fails only for a thread that has exited, which published everything.
            let _ = trace.flush();
        }
    }

    pub fn revive(&mut self) {
        if self.revivals > 0 {
            self.revivals -= 1;
            self.traces().for_each(|trace| _ = trace.enable_again());
        }
    }

    pub fn take_chunk(&mut self) -> Option<Chunk> {
        let published = self.events.rings.take_trace()?;
        self.full_at = published.full_at;
        // With many threads it costs too much to do this on the off chance.
        if self.full_at.is_some() || self.events.traces.len() == 1 {
            self.revivals = 2;
        }
        Some(self.chunk(published))
    }

    pub fn chunk(&self, Published { offset, bytes, .. }: Published) -> Chunk {
        Chunk { ring: Ring::Cpu(self.events.cpu), offset, reference: Some(read_tsc()), bytes, joint: Joint::Continues }
    }

    pub fn take_records(&mut self, sidebands: &mut Vec<Sideband>, now: Nanos) {
        let bytes = self.events.rings.take_records();
        if !bytes.is_empty() {
            self.may_have_lost = self.events.rings.is_filled_by(bytes.len());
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
                        self.revivals = 2;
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
