//! Follows each thread from leaving a CPU until it is back, to say why it was away.

use rustc_hash::FxHashMap;

use crate::pipeline::processes::Processes;
use crate::profile::{Peer, Reason, Wait, Waker};
use crate::stream::{Ring, Setup, Sideband, SidebandKind, TaskEvent};
use crate::units::{Nanos, Thread, Ticks, Tid};

/// A thread that comes onto a CPU so soon after another has left it has taken that one's place.
const MAX_SWITCH: Nanos = Nanos(100_000);

#[derive(Debug)]
struct Away {
    thread: Thread,
    since: Nanos,
    reason: Reason,
    woken: Option<Nanos>,
}

#[derive(Debug, Default)]
pub struct Waits {
    away: FxHashMap<Tid, Away>,
    /// By ring, the thread that a tracepoint has seen being preempted, and by which. Its switch record comes next.
    announced: FxHashMap<Option<Ring>, (Tid, Peer)>,
    /// By ring, the thread that has left it last.
    left: FxHashMap<Option<Ring>, Tid>,
}

impl Waits {
    pub fn observe(&mut self, sideband: &Sideband, setup: &Setup, processes: &Processes) {
        let &Sideband { thread, time, .. } = sideband;
        let ring = setup.ring_of(sideband);
        let peer = |thread: Thread| Peer { tid: thread.tid, pid: Some(thread.pid), name: processes.name_of(thread) };
        match &sideband.kind {
            &SidebandKind::Switch { out: true, other, is_preempted }
                if thread.own().known().is_some() && thread.tid.own() != Tid(0) =>
            {
                let announced = self.announced.remove(&ring).filter(|&(tid, _)| tid == thread.tid);
                let reason = match is_preempted {
                    true => Reason::Preempted(announced.map(|(_, by)| by).or(other.map(peer))),
                    false if setup.marks_preemptions => Reason::Blocked(None),
                    false => Reason::Unknown,
                };
                self.away.insert(thread.tid, Away { thread, since: time, reason, woken: None });
                self.left.insert(ring, thread.tid);
            }
            SidebandKind::Switch { out: false, .. } => {
                if let Some(tid) = self.left.remove(&ring).filter(|&tid| tid != thread.tid)
                    && let Some(Away { since, reason: Reason::Preempted(by @ None), .. }) = self.away.get_mut(&tid)
                    && time - *since <= MAX_SWITCH
                {
                    *by = Some(peer(thread));
                }
            }
            SidebandKind::Task(event) => match &**event {
                TaskEvent::Preempted { by, name } => {
                    self.announced
                        .insert(ring, (thread.tid, Peer { tid: *by, pid: None, name: Some(name.as_str().into()) }));
                }
                TaskEvent::Woke { woken, name, in_interrupt } => {
                    if let Some(Away { reason: Reason::Blocked(waker @ None), woken, .. }) = self.away.get_mut(woken) {
                        let name = processes.name_of(thread).or_else(|| name.as_deref().map(Into::into));
                        *waker = Some(if *in_interrupt {
                            Waker::Interrupt
                        } else {
                            Waker::Thread(Peer { name, ..peer(thread) })
                        });
                        *woken = Some(time);
                    }
                }
                TaskEvent::Crashed(_) | TaskEvent::Unknown => {}
            },
            _ => {}
        }
    }

    /// The wait of `thread` that ends at `time`, if it has been away and there is a clock.
    pub fn end(&mut self, thread: Thread, time: Nanos, setup: &Setup) -> Option<Wait> {
        let Away { since, reason, woken, .. } = self.away.remove(&thread.tid)?;
        let since = setup.tsc(since)?;
        let span = Ticks::between(Some(since), setup.tsc(time))?;
        Some(Wait { since, span, reason, woken: woken.and_then(|woken| setup.tsc(woken)) })
    }

    pub fn forget(&mut self, thread: Thread) {
        self.away.remove(&thread.tid);
    }

    /// In order.
    pub fn threads(&self) -> Vec<Thread> {
        let mut threads: Vec<Thread> = self.away.values().map(|away| away.thread).collect();
        threads.sort();
        threads
    }
}
