//! Decides when a CPU is flushed. A flush interrupts it, so one is due only where other trace waits for this CPU's.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::stream::SidebandKind;
use crate::units::{Cpu, Thread, Tid};

/// How long the trace of an idle CPU's interrupts and kernel threads may stay unpublished.
const IDLE_PERIOD: Duration = Duration::from_secs(2);

/// No more of the threads that have run on a CPU in one period are remembered.
const MAX_THREADS: usize = 64;

/// What a CPU can have in its ring while it is idle.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WhileIdle {
    Nothing,
    /// The kernel's trace, or the flag that VMX has blinded the trace unit.
    Something,
}

/// What has happened on one CPU, as far as flushing goes.
#[derive(Debug)]
pub struct Flushing {
    /// Whether the kernel has been told to keep this CPU from disturbance.
    pub is_isolated: bool,
    pub is_due: bool,
    /// The threads that have run in this period, without the idle task.
    ran: FxHashSet<Tid>,
    /// Whether the kernel has published any trace by itself in this period.
    has_published: bool,
    /// Whether the next AUX record is taken for that of the last flush.
    awaits_record: bool,
    /// Whether kernel threads have run since the last flush.
    holds_kernel_threads: bool,
    last: Instant,
}

impl Default for Flushing {
    fn default() -> Flushing {
        Flushing {
            is_isolated: false,
            is_due: false,
            ran: FxHashSet::default(),
            has_published: false,
            awaits_record: false,
            holds_kernel_threads: false,
            last: Instant::now(),
        }
    }
}

impl Flushing {
    pub fn observe(&mut self, thread: Thread, kind: &SidebandKind) {
        match kind {
            SidebandKind::Switch { .. } | SidebandKind::TraceStart(_) if thread.tid != Tid(0) => {
                // No period ends while trace is not streamed.
                self.ran.extend((self.ran.len() < MAX_THREADS).then_some(thread.tid));
            }
            // A reader forgets a thread at its EXIT record, so a kernel thread's trace cannot wait any longer.
            SidebandKind::Exit(_) => self.is_due |= self.holds_kernel_threads,
            SidebandKind::Aux(_) => self.has_published |= !std::mem::take(&mut self.awaits_record),
            _ => {}
        }
    }

    /// The flush that was due is being made, if the CPU `has_event` that it can reach.
    pub fn begin(&mut self, has_event: bool) {
        (self.is_due, self.holds_kernel_threads) = (false, false);
        (self.last, self.awaits_record) = (Instant::now(), has_event);
    }
}

/// Picks the CPUs to flush at the end of each period.
///
/// The kernel's housekeeping wakes even an idle CPU several times a second. Its threads share no stacks with others,
/// so their trace can wait until they run elsewhere.
pub struct Flushes {
    while_idle: WhileIdle,
    is_kernel_thread: fn(Tid) -> bool,
    /// Its answers so far. Asking reads a file, which the drain cannot afford for each CPU in each period.
    answers: FxHashMap<Tid, bool>,
    /// The idle CPU on which each has last run.
    kernel_threads: FxHashMap<Tid, Cpu>,
}

impl Flushes {
    pub fn new(while_idle: WhileIdle, is_kernel_thread: fn(Tid) -> bool) -> Flushes {
        Flushes { while_idle, is_kernel_thread, answers: FxHashMap::default(), kernel_threads: FxHashMap::default() }
    }

    /// The id of a thread that has exited may go to one of the other kind.
    pub fn note_exit(&mut self, thread: Tid) {
        self.answers.remove(&thread);
        self.kernel_threads.remove(&thread);
    }

    /// Each CPU comes with whether a thread is running on it.
    pub fn end_period(&mut self, cpus: &mut [(Cpu, bool, &mut Flushing)], now: Instant) {
        let mut left = FxHashSet::default();
        for (cpu, is_busy, state) in cpus.iter_mut() {
            let mut has_only_kernel_threads = !*is_busy && state.ran.len() < MAX_THREADS;
            for &thread in &state.ran {
                let earlier = self.kernel_threads.remove(&thread);
                left.extend(earlier.filter(|earlier| earlier != cpu));
                has_only_kernel_threads = has_only_kernel_threads
                    && *self.answers.entry(thread).or_insert_with(|| (self.is_kernel_thread)(thread));
                self.kernel_threads.extend(has_only_kernel_threads.then_some((thread, *cpu)));
            }
            state.holds_kernel_threads |= has_only_kernel_threads && !state.ran.is_empty();
            state.ran.clear();
            let has_trace =
                state.holds_kernel_threads || (self.while_idle == WhileIdle::Something && !state.is_isolated);
            // A busy CPU comes to the watermark by itself, and an isolated one is left to do so.
            state.is_due |= match (*is_busy, std::mem::take(&mut state.has_published)) {
                (true, has_published) => !has_published && !state.is_isolated,
                (false, _) => !has_only_kernel_threads || (has_trace && now >= state.last + IDLE_PERIOD),
            };
        }
        for (_, is_busy, state) in cpus.iter_mut().filter(|(cpu, ..)| left.contains(cpu)) {
            state.is_due |= state.holds_kernel_threads && !*is_busy;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::Aux;
    use crate::units::{Pid, TraceOffset};

    /// Whether CPU 0 is flushed after each period. A period has what CPUs 0 and 1 do: `u` a user's thread runs and `k` a
    /// kernel thread, `.` nothing, `b` a thread goes on running, and `w` it comes to the watermark too.
    fn flushes<const N: usize>(is_isolated: bool, periods: [&str; N]) -> [bool; N] {
        let mut flushes = Flushes::new(WhileIdle::Something, |thread| thread == Tid(b'k'.into()));
        let mut states = [Flushing { is_isolated, ..Flushing::default() }, Flushing::default()];
        let start = Instant::now();
        periods.map(|period| {
            let mut cpus = Vec::new();
            for ((cpu, state), what) in (0..).zip(&mut states).zip(period.bytes()) {
                let thread = Thread::leader(Pid(what.into()));
                match what {
                    b'u' | b'k' => state.observe(thread, &SidebandKind::TraceStart(thread)),
                    b'w' => {
                        state.observe(thread, &SidebandKind::Aux(Aux { offset: TraceOffset(0), size: 8, flags: 0 }))
                    }
                    _ => {}
                }
                cpus.push((Cpu(cpu), matches!(what, b'b' | b'w'), state));
            }
            flushes.end_period(&mut cpus, if period.ends_with("later") { start + 1000 * IDLE_PERIOD } else { start });
            let is_due = states[0].is_due;
            if is_due {
                states[0].begin(false);
            }
            is_due
        })
    }

    #[test]
    fn a_cpu_is_flushed_only_where_its_trace_is_waited_for() {
        assert_eq!(flushes(false, ["b.", "w.", "u.", "..", ".. later"]), [true, false, true, false, true]);
        assert_eq!(flushes(false, ["k.", "k.", ".k", ".k"]), [false, false, true, false]);
        assert_eq!(flushes(true, ["b.", "u.", ".. later"]), [false, true, false]);
    }
}
