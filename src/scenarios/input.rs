//! Turns the `setup` and `input` sections of a scenario into a stream.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use super::packets::Encoder;
use super::program::Program;
use super::text::{Scenario, number};
use crate::code::Space;
use crate::pipeline::Grain;
use crate::pt::clock::Conversion;
use crate::pt::config::{Config, Filter, Term};
use crate::session::Recording;
use crate::stacks::Selection;
use crate::stream::{Aux, Chunk, Gap, Joint, Record, Ring, Setup, Sideband, SidebandKind, Switches, TraceMode};
use crate::units::{Cpu, Nanos, Pid, Thread, Tid, TraceOffset};

/// The CPU or the thread whose ring supplies the bytes that make the sequencer settle.
const SPARE_RING: u32 = 999;
const PIECE_SIZE: usize = Grain::COARSE.piece_bytes;

/// Where the rings are cut into pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cuts {
    AsWritten,
    /// By a piece's worth of PADs before each.
    AtEveryPsb,
}

pub struct Input {
    setup: Setup,
    records: Vec<Record>,
    pub selection: Selection,
    pub interval: Option<Duration>,
}

impl Input {
    pub fn new(scenario: &Scenario, cuts: Cuts) -> Input {
        let program = Program::assemble(scenario);
        let mut setup = Setup::new(Config::minimal().with(Term::MTC, 1), scenario.name.clone());
        setup.conversion = Some(Conversion::IDENTITY);
        setup.switches = Switches::PerTask;
        let mut input = Input { setup, records: Vec::new(), selection: Selection::default(), interval: None };
        for line in &scenario.setup {
            input.set(line, &program);
        }

        let mut stream = Stream {
            setup: &input.setup,
            encoder: Encoder { program: &program, padding: if cuts == Cuts::AtEveryPsb { PIECE_SIZE } else { 0 } },
            records: program.kernel_records(),
            buffers: BTreeMap::new(),
            late: Vec::new(),
            newest: Nanos(1),
        };
        for line in &scenario.input {
            stream.add(line);
        }
        input.records = stream.finish();
        input
    }

    pub fn recording(&self) -> Recording {
        Recording::of(self.setup.clone(), self.records.clone()).selecting(self.selection.clone())
    }

    fn set(&mut self, line: &str, program: &Program) {
        let setup = &mut self.setup;
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["kernel"] => setup.traces_kernel = true,
            ["cpu-wide"] => setup.switches = Switches::CpuWide,
            ["per-thread"] => setup.per_cpu = false,
            ["snapshots"] => setup.mode = TraceMode::Snapshots,
            ["guest-code"] => setup.guest_code = true,
            ["no-mtc"] => setup.config = setup.config.with(Term::MTC, 0),
            ["no-tsc"] => setup.config = setup.config.with(Term::MTC, 0).with(Term::TSC, 0),
            ["no-sideband-times"] => setup.has_sideband_times = false,
            ["filter", function] => setup.filters.push(Filter { path: None, range: program.range(function) }),
            ["time", span] => self.selection.time = Some(time_span(span)),
            ["tid", tid] => self.selection.tids.push(Tid(id(tid))),
            ["under", function] => self.selection.under = Some(function.into()),
            [flag @ ("hide" | "only"), ref patterns @ ..] => {
                let patterns = Vec::from_iter(patterns.iter().map(|&pattern| pattern.into()));
                let (hide, only) = if flag == "hide" { (patterns, Vec::new()) } else { (Vec::new(), patterns) };
                self.selection.visibility = Some(crate::code::Visibility { hide, only }.into());
            }
            ["space", "user"] => self.selection.spaces.push(Space::User),
            ["space", "kernel"] => self.selection.spaces.push(Space::Kernel),
            ["interval", nanos] => self.interval = Some(Duration::from_nanos(number(nanos))),
            _ => panic!("`{line}` is no setting"),
        }
    }
}

/// The bytes of a ring that the kernel has yet to publish.
#[derive(Default)]
struct Buffer {
    offset: TraceOffset,
    bytes: Vec<u8>,
}

struct Stream<'a> {
    setup: &'a Setup,
    encoder: Encoder<'a>,
    records: Vec<Record>,
    buffers: BTreeMap<Ring, Buffer>,
    /// Chunks that are read only after the next `settle`.
    late: Vec<Record>,
    /// The latest time of a side-band record.
    newest: Nanos,
}

impl Stream<'_> {
    fn add(&mut self, line: &str) {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["round"] => self.records.push(Record::Round),
            ["settle"] => self.settle(),
            ["paused", name, span] => {
                let span = time_span(span);
                let gap = Gap::paused().on(ring(name).cpu()).during(Some(span.start), Some(span.end));
                self.records.push(Record::Gap(gap));
            }
            ["began-paused", span] => {
                let span = time_span(span);
                self.records.push(Record::Gap(Gap::started_paused().during(Some(span.start), Some(span.end))));
            }
            ["found", who, name, ref objects @ ..] => self.add_existing(thread(who), name, objects),
            [first, ref packets @ ..] if let Some(name) = first.strip_suffix(':') => {
                let bytes = self.encoder.encode(packets);
                self.buffers.entry(ring(name)).or_default().bytes.extend(bytes);
            }
            [time, name, "aux", ref flags @ ..] => self.publish(Nanos(number(time)), ring(name), flags),
            [time, name, "snapshot"] => self.add_after(Joint::AfterUnsaved, Nanos(number(time)), ring(name)),
            [time, name, "seek"] => self.add_after(Joint::AfterUnwanted, Nanos(number(time)), ring(name)),
            [time, name, who, ref event @ ..] => {
                for kind in self.sideband_kinds(thread(who), event) {
                    self.add_sideband(Nanos(number(time)), ring(name), thread(who), kind);
                }
            }
            _ => panic!("`{line}` is no input"),
        }
    }

    fn sideband_kinds(&self, running: Thread, event: &[&str]) -> Vec<SidebandKind> {
        let map = |object: &str| self.encoder.program.map(object, running);
        let kind = match *event {
            ["start"] => SidebandKind::TraceStart(running),
            ["in"] => SidebandKind::Switch { out: false, other: None, is_preempted: false },
            ["in", "from", other] => {
                SidebandKind::Switch { out: false, other: Some(thread(other)), is_preempted: false }
            }
            ["out"] => SidebandKind::Switch { out: true, other: None, is_preempted: false },
            ["out", "to", other] => SidebandKind::Switch { out: true, other: Some(thread(other)), is_preempted: false },
            ["fork", child] => SidebandKind::Fork { child: thread(child), parent: running, existing: false },
            ["exit"] => SidebandKind::Exit(running),
            ["comm", name] => SidebandKind::Comm { thread: running, name: name.into(), exec: false },
            ["comm", name, "of", other] => SidebandKind::Comm { thread: thread(other), name: name.into(), exec: false },
            ["mmap", object] => SidebandKind::Map(map(object)),
            ["mmap", object, "writable"] => {
                let mut map = map(object);
                map.protection |= libc::PROT_WRITE as u32;
                SidebandKind::Map(map)
            }
            ["exec", name, "setuid"] => {
                let comm = SidebandKind::Comm { thread: running, name: name.into(), exec: true };
                return vec![comm, SidebandKind::Exit(running)];
            }
            ["exec", name] => {
                let comm = SidebandKind::Comm { thread: running, name: name.into(), exec: true };
                return vec![comm, SidebandKind::Map(map(name))];
            }
            _ => panic!("`{}` is no side-band record", event.join(" ")),
        };
        vec![kind]
    }

    fn add_sideband(&mut self, time: Nanos, ring: Ring, thread: Thread, kind: SidebandKind) {
        self.newest = self.newest.max(time);
        self.records.push(Record::Sideband(Sideband { time, cpu: ring.cpu(), thread, kind }));
    }

    /// What a recorder finds in /proc.
    fn add_existing(&mut self, thread: Thread, name: &str, objects: &[&str]) {
        let mut kinds = vec![
            SidebandKind::Fork { child: thread, parent: thread, existing: true },
            SidebandKind::Comm { thread, name: name.into(), exec: false },
        ];
        kinds.extend(objects.iter().map(|object| SidebandKind::Map(self.encoder.program.map(object, thread))));
        self.records.extend(kinds.into_iter().map(|kind| Record::Sideband(Sideband::existing(thread, kind))));
    }

    fn take_chunk(&mut self, time: Nanos, ring: Ring) -> Chunk {
        self.newest = self.newest.max(time);
        let buffer = self.buffers.entry(ring).or_default();
        let bytes = std::mem::take(&mut buffer.bytes);
        let reference = Conversion::IDENTITY.tsc(time);
        let chunk = Chunk {
            ring,
            offset: buffer.offset,
            reference,
            bytes: bytes.into(),
            joint: Joint::Continues,
            in_file: None,
        };
        buffer.offset = chunk.end();
        chunk
    }

    /// Adds bytes that do not continue those before them, if there are any.
    fn add_after(&mut self, joint: Joint, time: Nanos, ring: Ring) {
        let mut chunk = self.take_chunk(time, ring);
        if chunk.offset != TraceOffset(0) {
            chunk.joint = joint;
        }
        self.records.push(Record::Trace(chunk));
    }

    /// Adds an AUX record, and the bytes that it announces.
    fn publish(&mut self, time: Nanos, ring: Ring, flags: &[&str]) {
        let mut chunk = self.take_chunk(time, ring);
        let mut aux = Aux { offset: chunk.offset, size: chunk.bytes.len() as u64, flags: 0 };
        for &flag in flags {
            match flag {
                "truncated" => aux.flags |= Aux::TRUNCATED,
                "partial" => aux.flags |= Aux::PARTIAL,
                "padded" => {
                    chunk.bytes = [&chunk.bytes[..], &[0; 7][..chunk.bytes.len().wrapping_neg() % 8]].concat().into()
                }
                "late" => {}
                _ => panic!("`{flag}` is no flag of an AUX record"),
            }
        }
        let thread = match ring {
            Ring::Cpu(_) => Thread::UNKNOWN,
            Ring::Thread(tid) => Thread { pid: Pid(tid.0), tid },
        };
        self.add_sideband(time, ring, thread, SidebandKind::Aux(aux));
        if flags.contains(&"late") {
            self.late.push(Record::Trace(chunk));
        } else if !chunk.bytes.is_empty() {
            self.records.push(Record::Trace(chunk));
        }
    }

    /// Has all that was published so far decoded, by making the file long enough.
    fn settle(&mut self) {
        let ring = if self.setup.per_cpu { Ring::Cpu(Cpu(SPARE_RING)) } else { Ring::Thread(Tid(SPARE_RING)) };
        let idle_piece = Encoder { padding: PIECE_SIZE, ..self.encoder }.encode(&["psb+"]);
        self.buffers.entry(ring).or_default().bytes = idle_piece.repeat(Grain::MAX_SETTLE_BYTES / PIECE_SIZE);
        let chunk = self.take_chunk(self.newest, ring);
        self.records.extend([Record::Trace(chunk), Record::Round, Record::Round]);
        self.records.append(&mut self.late);
    }

    fn finish(mut self) -> Vec<Record> {
        /// Later than anything that a scenario says.
        const END: Nanos = Nanos(10_000_000_000);
        let rings: Vec<Ring> = self.buffers.keys().copied().collect();
        for ring in rings {
            if !self.buffers[&ring].bytes.is_empty() {
                self.publish(END, ring, &[]);
            }
        }
        self.records
    }
}

fn id(word: &str) -> u32 {
    number(word).try_into().expect("it fits 32 bits")
}

/// `PID/TID`, or `PID` for the first thread of a process.
fn thread(word: &str) -> Thread {
    let (pid, tid) = word.split_once('/').unwrap_or((word, word));
    Thread { pid: Pid(id(pid)), tid: Tid(id(tid)) }
}

fn ring(word: &str) -> Ring {
    match (word.strip_prefix("cpu"), word.strip_prefix("thread")) {
        (Some(cpu), _) => Ring::Cpu(Cpu(id(cpu))),
        (_, Some(tid)) => Ring::Thread(Tid(id(tid))),
        _ => panic!("`{word}` is no ring"),
    }
}

fn time_span(word: &str) -> Range<Nanos> {
    let (start, end) = word.split_once("..").unwrap_or_else(|| panic!("`{word}` is no span of time"));
    Nanos(number(start))..Nanos(number(end))
}
