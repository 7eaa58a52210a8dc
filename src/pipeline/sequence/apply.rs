//! What each side-band record does to the threads, their code and the rings.

use std::sync::Arc;

use super::Sequencer;
use crate::profile::{Change, Notice};
use crate::stream::{
    Map, Memory, Ring, RuntimeCode, Sideband, SidebandKind, Switches, Whose, printable, printable_path,
};
use crate::units::{Address, Nanos, Pid, Thread, Ticks, Tid, Tsc};

/// For how long after its exit a thread may still be seen in the kernel.
const AFTERLIFE: Nanos = Nanos(1_000_000_000);

impl Sequencer<'_> {
    pub(super) fn apply(&mut self, sideband: Sideband) {
        let (ring, time) = (self.setup.ring_of(&sideband), sideband.time);
        while let Some((_, thread)) = self.dying.pop_front_if(|(deadline, _)| *deadline <= time) {
            self.bury(thread, time);
        }
        match sideband.kind {
            SidebandKind::Map(map) => self.map(&map, time),
            SidebandKind::Comm { thread, name, exec: true } => {
                self.processes.exec(thread);
                self.end_run(ring, thread, time);
                self.notice(time, Notice::Change(thread, Change::Execed(name)));
            }
            SidebandKind::Comm { thread, name, exec: false } => {
                self.end_run(ring, sideband.thread, time);
                self.notice(time, Notice::Change(thread, Change::Named(name)));
            }
            SidebandKind::Fork { child, existing: true, .. } => {
                self.processes.epoch(child);
                self.notice(time, Notice::Change(child, Change::Found));
            }
            SidebandKind::Fork { child, parent, existing: false } => {
                self.dying.retain(|(_, thread)| thread.tid != child.tid);
                self.processes.fork(parent, child);
                self.end_run(ring, parent, time);
                self.notice(time, Notice::Change(child, Change::Born { parent }));
            }
            SidebandKind::Exit(thread) if self.setup.traces_kernel => {
                self.dying.push_back((time + AFTERLIFE, thread));
                if self.setup.switches != Switches::CpuWide {
                    self.switch(ring, None, time);
                }
            }
            SidebandKind::Exit(thread) => {
                self.switch(ring, None, time);
                self.bury(thread, time);
            }
            SidebandKind::Switch { out: true, other } => {
                if sideband.thread.known().is_some_and(|thread| thread.tid != Tid(0)) {
                    self.away.insert(sideband.thread.tid, time);
                }
                // In the kernel, the time between the two records belongs to neither thread alone.
                self.switch(ring, other.filter(|_| !self.setup.traces_kernel), time);
            }
            SidebandKind::Switch { out: false, .. } => self.switch(ring, Some(sideband.thread), time),
            SidebandKind::TraceStart(thread) => {
                self.switch(ring, Some(thread), time);
                ring.into_iter().for_each(|ring| self.ring_sequencer(ring).start_tracing(time));
            }
            SidebandKind::Poke { address, old, new } => self.poke(address, &old, new, time),
            SidebandKind::KernelSymbol { address, length, is_bpf: false, is_gone, name } => {
                let end = address.plus(length.into());
                _ = if is_gone {
                    self.trampolines.remove(&end)
                } else {
                    self.trampolines.insert(end, printable(&name))
                };
            }
            SidebandKind::KernelSymbol { .. }
            | SidebandKind::Module { .. }
            | SidebandKind::Lost { .. }
            | SidebandKind::Aux(_) => {}
        }
    }

    fn map(&mut self, map: &Map, time: Nanos) {
        let is_kernel = map.start.is_kernel();
        // What was found in /proc may be announced by the kernel too.
        if !is_kernel && time != Nanos(0) && self.setup.has_sideband_times && self.processes.is_rewritable(map) {
            let text = format!(
                "{} has made its code writable, so what ran may differ from the file",
                printable_path(&map.path)
            );
            self.notice(time, Notice::Warning(text));
        }
        let Sequencer { processes, library, rings, .. } = self;
        let is_renewed =
            if is_kernel { processes.map_kernel(Whose::Host, map, library) } else { processes.map(map, library) };
        if is_renewed {
            for ring_sequencer in rings.values_mut() {
                if let Some(thread) =
                    ring_sequencer.running().filter(|thread| is_kernel || thread.pid == map.thread.pid)
                {
                    ring_sequencer.enter(thread, processes.epochs(thread), time);
                }
            }
        }
        self.announce_objects();
    }

    fn poke(&mut self, address: Address, old: &[u8], new: Vec<u8>, time: Nanos) {
        if !old.is_empty() {
            let (kernel, mut patches) = (self.processes.kernel(Whose::Host), self.common.patches.borrow_mut());
            let site =
                kernel.borrow().poke(Arc::make_mut(&mut patches), address, Tsc::order(self.setup.tsc(time)), old, &new);
            return site.into_iter().for_each(|(object, offset)| self.notice(time, Notice::Patched(object, offset)));
        }
        let name = self.trampolines.range(address..).next().map_or("kprobe_insn_page", |(_, name)| name);
        let runtime_code =
            RuntimeCode::of(time, Pid(0), address, "[trampoline]".into(), Memory::named(new, name.to_owned()));
        let map = runtime_code.map();
        self.map(&map, time);
    }

    fn bury(&mut self, thread: Thread, time: Nanos) {
        self.processes.exit(thread);
        self.away.remove(&thread.tid);
        // Without a clock this would overtake the thread's trace.
        if self.setup.sideband_clock().is_some() {
            self.notice(time, Notice::Change(thread, Change::Exited));
        }
    }

    fn switch(&mut self, ring: Option<Ring>, next: Option<Thread>, time: Nanos) {
        let Some(ring) = ring else { return };
        // Neither the idle task nor one that has been reaped runs user code.
        let can_run = |thread: &Thread| {
            self.setup.traces_kernel || !self.setup.per_cpu || (thread.known().is_some() && thread.tid != Tid(0))
        };
        match next.filter(can_run) {
            Some(thread) if self.ring_sequencer(ring).running() == Some(thread) => {}
            Some(thread) => {
                if let Some(since) = self.away.remove(&thread.tid) {
                    self.notice(
                        time,
                        Notice::Change(
                            thread,
                            Change::WasAway(
                                Ticks::between(self.setup.tsc(since), self.setup.tsc(time)).unwrap_or_default(),
                            ),
                        ),
                    );
                }
                let epochs = self.processes.epochs(thread);
                self.ring_sequencer(ring).enter(thread, epochs, time);
            }
            None => self.ring_sequencer(ring).leave(time),
        }
    }

    /// Makes the running thread start a new run, so that a change can be applied between the two.
    fn end_run(&mut self, ring: Option<Ring>, thread: Thread, time: Nanos) {
        if let Some(ring) = ring
            && self.ring_sequencer(ring).running().is_some_and(|running| running.pid == thread.pid)
        {
            let epochs = self.processes.epochs(thread);
            self.ring_sequencer(ring).enter(thread, epochs, time);
        }
    }
}
