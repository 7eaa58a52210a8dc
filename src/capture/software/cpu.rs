//! One imaginary CPU with a trace unit: turns what the stepper sees into the records that a kernel would give.

use nix::time::{ClockId, clock_gettime};

use crate::pt::encode::Encoder;
use crate::pt::scan::Position;
use crate::stream::{Aux, Chunk, Joint, Record, Ring, Sideband, SidebandKind};
use crate::units::{Cpu, Nanos, Thread, TraceOffset, Tsc};
use crate::x86::{Class, Insn};

const CPU: Cpu = Cpu(0);
const PSB_PERIOD: usize = 4096;
const INSTRUCTIONS_PER_TIMESTAMP: u32 = 32;

#[derive(Debug, Default)]
pub struct SoftwareCpu {
    encoder: Encoder,
    records: Vec<Record>,
    offset: TraceOffset,
    /// The last reading of our time-stamp counter, which counts nanoseconds and never gives a value twice.
    last_time: u64,
    /// How many instructions have run since the last timing packet.
    unstamped: u32,
    running: Option<Thread>,
    /// The next instruction. `None` while packet generation is off.
    position: Option<Position>,
}

impl SoftwareCpu {
    fn now(&mut self) -> u64 {
        let now =
            clock_gettime(ClockId::CLOCK_MONOTONIC).map_or(0, |time| Nanos::from(std::time::Duration::from(time)).0);
        self.last_time = now.max(self.last_time + 1);
        self.last_time
    }

    fn stamp(&mut self) {
        let now = Tsc::order(Tsc::new(self.now()));
        match self.encoder.since_psb() >= PSB_PERIOD {
            true => self.encoder.psb(now, self.position.map(|position| (position.address, position.mode))),
            false => self.encoder.time(now),
        }
        self.unstamped = 0;
    }

    fn record(&mut self, thread: Thread, kind: SidebandKind) {
        let time = Nanos(self.now());
        self.records.push(Record::Sideband(Sideband { time, cpu: Some(CPU), thread, kind }));
    }

    /// Turns packet generation off, as an interrupt into the untraced kernel does.
    fn pause(&mut self) {
        if let Some(position) = self.position {
            self.stamp();
            self.encoder.interrupt(position.address);
            self.position = None;
        }
    }

    fn switch_to(&mut self, thread: Thread) {
        if self.running == Some(thread) {
            return;
        }
        self.pause();
        if let Some(previous) = self.running.replace(thread) {
            self.record(previous, SidebandKind::Switch { out: true, other: None, is_preempted: false });
        }
        let is_first = self.last_time == 0;
        self.record(
            thread,
            if is_first {
                SidebandKind::TraceStart(thread)
            } else {
                SidebandKind::Switch { out: false, other: None, is_preempted: false }
            },
        );
    }

    /// `thread` did something in the kernel.
    pub fn sideband(&mut self, thread: Thread, kind: SidebandKind) {
        self.switch_to(thread);
        self.pause();
        if matches!(kind, SidebandKind::Exit(_)) {
            self.running = None;
        }
        self.record(thread, kind);
    }

    /// Makes the trace show `thread` at `position`, with a TIP.PGE unless the flow is there already.
    fn stand_at(&mut self, thread: Thread, position: Position) {
        self.switch_to(thread);
        if self.position != Some(position) {
            self.pause();
            self.stamp();
            self.encoder.enable(position.address, position.mode);
            self.position = Some(position);
        }
    }

    /// `thread` executed `insn` at `at`, and next stood at `to`.
    pub fn execute(&mut self, thread: Thread, at: Position, insn: Insn, to: Position) {
        // Each round of a repeated string instruction is a step, but only the last completes it.
        if insn.class == Class::Plain && to == at {
            return;
        }
        self.stand_at(thread, at);
        self.unstamped += 1;
        if self.unstamped >= INSTRUCTIONS_PER_TIMESTAMP {
            self.stamp();
        }
        // `to` is not trusted for direct branches: the kernel may have moved the thread, say to a signal handler.
        // `stand_at` records such a move at the next instruction.
        let next = at.address.plus(insn.length.into());
        let target = next.plus(i64::from(insn.displacement) as u64);
        let address = match insn.class {
            Class::Conditional if to.address != target => next,
            class if class == Class::Return || class.is_indirect() => to.address,
            _ => target,
        };
        self.encoder.branch(insn.class, next, address, to.mode);
        self.position = Some(Position { address, ..to });
    }

    /// `thread` executed the system call instruction at `at`.
    pub fn system_call(&mut self, thread: Thread, at: Position) {
        self.stand_at(thread, at);
        self.stamp();
        self.encoder.disable();
        self.position = None;
    }

    /// Everything since the last call, as one round.
    pub fn publish(&mut self) -> Vec<Record> {
        self.pause();
        let offset = self.offset;
        let bytes = self.encoder.take();
        if !bytes.is_empty() {
            let aux = Aux { offset, size: bytes.len() as u64, flags: 0 };
            self.offset = aux.end();
            self.record(self.running.unwrap_or(Thread::UNKNOWN), SidebandKind::Aux(aux));
            let reference = Tsc::new(self.now());
            self.records.push(Record::Trace(Chunk {
                ring: Ring::Cpu(CPU),
                offset,
                reference,
                bytes: bytes.into(),
                joint: Joint::Continues,
                in_file: None,
            }));
        }
        self.records.push(Record::Round);
        std::mem::take(&mut self.records)
    }
}
