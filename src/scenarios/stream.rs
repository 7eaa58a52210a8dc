//! Builds long streams round by round, for tests of bounds on memory. One CPU runs a counted loop again and again.

use std::sync::{Arc, Weak};

use crate::pt::clock::Conversion;
use crate::pt::config::{Config, Term};
use crate::pt::packet::PSB;
use crate::stream::{
    Aux, Chunk, Content, Joint, Map, Memory, Record, Ring, RuntimeCode, Setup, Sideband, SidebandKind, Switches,
};
use crate::units::{Address, Cpu, Nanos, Pid, Thread, Tid, TraceOffset, Tsc};

pub const PROCESS: Thread = thread(10);
/// Six rounds of `dec` and `jnz`, and the `syscall`.
pub const LOOP_INSTRUCTIONS: u64 = 6 * 2 + 1;

const START: Address = Address(0x1000);
/// `1: dec %ecx; jnz 1b; syscall`
const CODE: [u8; 6] = [0xff, 0xc9, 0x75, 0xfc, 0x0f, 0x05];

/// A thread of [`PROCESS`].
pub const fn thread(tid: u32) -> Thread {
    Thread { pid: Pid(10), tid: Tid(tid) }
}

pub struct Stream {
    records: Vec<Record>,
    now: u64,
    offset: TraceOffset,
    running: Thread,
}

impl Stream {
    pub fn setup() -> Setup {
        let setup = Setup::new(Config::minimal().with(Term::MTC, 1), "a loop".into());
        Setup { conversion: Some(Conversion::IDENTITY), switches: Switches::PerTask, ..setup }
    }

    /// [`PROCESS`] runs, is called `looper`, and has the function `spin`.
    pub fn started() -> Stream {
        let mut stream = Stream { records: Vec::new(), now: 0, offset: TraceOffset(0), running: PROCESS };
        stream.sideband(SidebandKind::TraceStart(PROCESS));
        stream.sideband(SidebandKind::Comm { thread: PROCESS, name: b"looper".to_vec(), exec: true });
        stream.load(PROCESS, "spin");
        stream
    }

    fn tick(&mut self) -> Nanos {
        self.now += 10;
        Nanos(self.now)
    }

    pub fn sideband(&mut self, kind: SidebandKind) -> &mut Stream {
        let time = self.tick();
        self.records.push(Record::Sideband(Sideband { time, cpu: Some(Cpu(0)), thread: self.running, kind }));
        self
    }

    pub fn switch(&mut self, next: Thread) -> &mut Stream {
        self.sideband(SidebandKind::Switch { out: true, other: None, is_preempted: false });
        self.running = next;
        self.sideband(SidebandKind::Switch { out: false, other: None, is_preempted: false })
    }

    /// The loop of `thread`'s process is replaced by one called `name`, whose bytes the result refers to.
    pub fn load(&mut self, thread: Thread, name: &str) -> Weak<Memory> {
        let code =
            RuntimeCode::of(self.tick(), thread.pid, START, Map::JIT.into(), Memory::named(CODE.to_vec(), name.into()));
        let Content::Memory(memory) = &code.code.as_ref().unwrap().content else { unreachable!() };
        let memory = Arc::downgrade(memory);
        self.records.push(Record::RuntimeCode(code));
        memory
    }

    /// One call of the loop, padded to `size` bytes of trace.
    pub fn run_loop(&mut self, size: usize) -> &mut Stream {
        let tsc = self.tick().0 << 8 | 0x19;
        // PSBEND, MODE.Exec, TIP.PGE at the start, a TNT with five taken branches and one that is not, and TIP.PGD.
        let packets = [0x02, 0x23, 0x99, 0x01, 0x71, 0x00, 0x10, 0, 0, 0, 0, 0b1111_1100, 0x01];
        let mut bytes = [&PSB[..], &tsc.to_le_bytes(), &packets].concat();
        bytes.resize(size, 0);
        let aux = Aux { offset: self.offset, size: size as u64, flags: 0 };
        self.offset = aux.end();
        self.sideband(SidebandKind::Aux(aux));
        let reference = Tsc::new(self.tick().0);
        self.records.push(Record::Trace(Chunk {
            ring: Ring::Cpu(Cpu(0)),
            offset: aux.offset,
            reference,
            bytes: bytes.into(),
            joint: Joint::Continues,
            in_file: None,
        }));
        self
    }

    /// Takes the last record back, so that it can come later.
    pub fn take_last(&mut self) -> Record {
        self.records.pop().unwrap()
    }

    pub fn round(&mut self) -> Vec<Record> {
        self.records.push(Record::Round);
        std::mem::take(&mut self.records)
    }
}
