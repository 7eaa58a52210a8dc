//! Follows each thread from leaving a CPU until it is back, to say why it was away.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::pipeline::processes::Processes;
use crate::stacks::{Peer, Reason, Wait, Waker};
use crate::stream::{Ring, Setup, Sideband, SidebandKind, Switches, TaskEvent, TraceMode};
use crate::units::{Nanos, Thread, Ticks, Tid};

/// A thread that comes onto a CPU so soon after another has left it has taken that one's place.
const MAX_SWITCH: Nanos = Nanos(100_000);

#[derive(Debug)]
struct Away {
    thread: Thread,
    ring: Option<Ring>,
    since: Nanos,
    reason: Reason,
    woken: Option<Nanos>,
    /// While it is not known who has preempted it: for how long each traced thread has had its CPU.
    rivals: FxHashMap<Peer, Nanos>,
}

impl Away {
    /// The rival that has had the CPU for most of a wait that ends at `time`.
    fn chief_rival(&self, time: Nanos) -> Option<Peer> {
        let half = Nanos((time - self.since).0 / 2);
        self.rivals.iter().find(|&(_, &span)| span > half).map(|(rival, _)| rival.clone())
    }
}

#[derive(Debug, Default)]
pub struct Waits {
    away: FxHashMap<Tid, Away>,
    /// In snapshots: from when on no switch is missing, and the threads that have had any.
    complete_since: Option<Nanos>,
    have_run: FxHashSet<Tid>,
    /// They can still be traced for a while. Their last switch begins no wait.
    exiting: FxHashSet<Tid>,
    /// By ring, the thread that a tracepoint has seen being preempted, and by which. Its switch record comes next.
    announced: FxHashMap<Option<Ring>, (Tid, Peer)>,
    /// By ring, the threads that were preempted there by one that is not known, each with the time at which it left.
    unexplained: FxHashMap<Option<Ring>, Vec<(Tid, Nanos)>>,
    /// By ring, the thread that runs while those wait, and when it came.
    arrivals: FxHashMap<Option<Ring>, (Peer, Nanos)>,
}

impl Waits {
    pub fn observe(&mut self, sideband: &Sideband, setup: &Setup, processes: &Processes) {
        let &Sideband { thread, time, .. } = sideband;
        let ring = setup.ring_of(sideband);
        match sideband.kind {
            SidebandKind::Switch { .. } | SidebandKind::TraceStart(_) if setup.mode == TraceMode::Snapshots => {
                self.complete_since.get_or_insert(time);
                self.have_run.insert(thread.tid);
            }
            SidebandKind::Lost { .. } => self.complete_since = None,
            _ => {}
        }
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
                self.end_timeslice(ring, time);
                if reason == Reason::Preempted(None) {
                    self.unexplained.entry(ring).or_default().push((thread.tid, time));
                }
                let rivals = FxHashMap::default();
                self.away.insert(thread.tid, Away { thread, ring, since: time, reason, woken: None, rivals });
            }
            &SidebandKind::Exit(gone) if setup.traces_kernel && setup.switches == Switches::CpuWide => {
                self.exiting.insert(gone.tid);
                self.end_timeslice(ring, time);
            }
            SidebandKind::Exit(_) => self.end_timeslice(ring, time),
            SidebandKind::Switch { out: false, .. } => {
                let Some(waiting) = self.unexplained.get_mut(&ring) else { return };
                if let Some((tid, _)) =
                    waiting.pop_if(|&mut (tid, since)| tid != thread.tid && time - since <= MAX_SWITCH)
                    && let Some(Away { reason: Reason::Preempted(by @ None), .. }) = self.away.get_mut(&tid)
                {
                    *by = Some(peer(thread));
                }
                if !waiting.is_empty() {
                    self.arrivals.insert(ring, (peer(thread), time));
                }
            }
            SidebandKind::Task(event) => match &**event {
                TaskEvent::Preempted { by, name } => {
                    self.announced
                        .insert(ring, (thread.tid, Peer { tid: *by, pid: None, name: Some(name.as_str().into()) }));
                }
                TaskEvent::Woke { woken, name, in_interrupt } => {
                    // A hit lacks the record of a thread that has gone to sleep before it.
                    if let Some(since) = self.complete_since.filter(|_| !self.have_run.contains(woken))
                        && let Some(thread) = processes.thread_of(*woken)
                    {
                        let (reason, rivals) = (Reason::Blocked(None), FxHashMap::default());
                        self.away.entry(*woken).or_insert(Away { thread, ring, since, reason, woken: None, rivals });
                    }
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

    /// The running thread leaves `ring`. Its timeslice counts for those that still wait to be back.
    fn end_timeslice(&mut self, ring: Option<Ring>, time: Nanos) {
        let Some(((rival, arrival), waiting)) = self.arrivals.remove(&ring).zip(self.unexplained.get_mut(&ring)) else {
            return;
        };
        waiting.retain(|&(tid, since)| {
            let Some(away) = self.away.get_mut(&tid).filter(|away| away.since == since) else { return false };
            *away.rivals.entry(rival.clone()).or_default() += time - arrival;
            true
        });
    }

    /// The wait of `thread` that ends at `time`, if it has been away and there is a clock.
    pub fn end(&mut self, thread: Thread, time: Nanos, setup: &Setup) -> Option<Wait> {
        let mut away = self.away.remove(&thread.tid)?;
        if away.reason == Reason::Preempted(None) {
            // A rival still has the old CPU if the thread is back on another.
            if let Some((rival, arrival)) = self.arrivals.get(&away.ring).filter(|(rival, _)| rival.tid != thread.tid) {
                *away.rivals.entry(rival.clone()).or_default() += time - away.since.max(*arrival);
            }
            away.reason = Reason::Preempted(away.chief_rival(time));
        }
        let Away { since, reason, woken, .. } = away;
        let since = setup.tsc(since)?;
        let span = Ticks::between(Some(since), setup.tsc(time))?;
        Some(Wait { since, span, reason, woken: woken.and_then(|woken| setup.tsc(woken)) })
    }

    pub fn forget(&mut self, thread: Thread) {
        self.away.remove(&thread.tid);
        self.have_run.remove(&thread.tid);
        self.exiting.remove(&thread.tid);
    }

    /// In order.
    pub fn threads(&self) -> Vec<Thread> {
        let mut threads: Vec<Thread> = self.away.values().map(|away| away.thread).collect();
        threads.retain(|thread| !self.exiting.contains(&thread.tid));
        threads.sort();
        threads
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::code::Library;
    use crate::pt::clock::Conversion;
    use crate::pt::config::Config;
    use crate::units::{Cpu, Pid};

    /// Who has preempted thread 1, which is away from 1 ms to 101 ms. Others have `timeslices`, in microseconds.
    /// It is back on another CPU if the last of those goes on beyond that.
    fn preemptor(timeslices: &[(u32, std::ops::Range<u64>)]) -> Option<u32> {
        let setup = Setup { conversion: Some(Conversion::IDENTITY), ..Setup::new(Config::minimal(), String::new()) };
        let (mut waits, processes) = (Waits::default(), Processes::new(&setup, Library::default()));
        let thread = |tid| Thread { pid: Pid(1), tid: Tid(tid) };
        let mut switch = |cpu, tid, out, micros: u64| {
            let kind = SidebandKind::Switch { out, other: None, is_preempted: out };
            let sideband = Sideband { time: Nanos(1000 * micros), cpu: Some(Cpu(cpu)), thread: thread(tid), kind };
            waits.observe(&sideband, &setup, &processes);
        };
        switch(0, 1, true, 1000);
        let mut free_cpu = 0;
        for (tid, timeslice) in timeslices {
            switch(0, *tid, false, timeslice.start);
            match timeslice.end < 101_000 {
                true => switch(0, *tid, true, timeslice.end),
                false => free_cpu = 1,
            }
        }
        switch(free_cpu, 1, false, 101_000);
        match waits.end(thread(1), Nanos(101_000_000), &setup).unwrap().reason {
            Reason::Preempted(by) => by.map(|by| by.tid.0),
            other => panic!("{other:?}"),
        }
    }

    #[test]
    fn a_preemptor_takes_the_cpu_at_once_or_has_it_for_most_of_the_wait() {
        assert_eq!(preemptor(&[(2, 1010..2000), (3, 2010..100_000)]), Some(2));
        assert_eq!(preemptor(&[(2, 5000..6000), (3, 7000..40_000), (3, 60_000..90_000)]), Some(3));
        assert_eq!(preemptor(&[(2, 5000..6000), (3, 7000..40_000)]), None);
        assert_eq!([preemptor(&[(2, 5000..200_000)]), preemptor(&[(2, 90_000..200_000)])], [Some(2), None]);
    }
}
