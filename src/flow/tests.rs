//! Holds the fast path to the walker, and the walker to the truth, on traces of several threads that take random
//! paths through this test program's own code.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};

use super::*;
use crate::code::{AddressSpace, FunctionId, Library, Patches, Place, SpaceId, identify};
use crate::pt::clock::Conversion;
use crate::pt::encode::Encoder;
use crate::pt::scan::Engine;
use crate::pt::sync::PsbPlus;
use crate::stacks::{Detail, Tally};
use crate::stream::{Code, Map, Memory, Symbol};
use crate::units::{Address, FileOffset, Nanos, Pid, Thread, Tid, Tsc};
use crate::x86::{self, Class, Mode, Reader};

/// Where each process maps the program. The first two overlap, so that an address means different code in each.
const BASES: [u64; 3] = [0x5555_0000_0000, 0x5555_0000_1000, 0x7777_0000_0000];
/// The process of each thread.
const PROCESSES: [usize; 4] = [0, 0, 1, 2];
const INSTRUCTIONS: u64 = 30_000;

const KERNEL: Address = Address(0xffff_ffff_8100_0000);
const KERNEL_CODE: [u8; 14] = [
    0xe8, 7, 0, 0, 0, // 0: call 12
    0xe8, 3, 0, 0, 0, // 5: call 13
    0x48, 0xcf, // 10: iretq
    0xc3, // 12: ret
    0xc3, // 13: ret
];
const KERNEL_SYMBOLS: [(u64, &str); 3] = [(0, "interrupt"), (12, "__perf_event_task_sched_out"), (13, "__switch_to")];
const IRETQ: u64 = 10;

struct Program {
    bytes: Vec<u8>,
    /// Their file offsets. The file is mapped whole, so an address is a base plus an offset.
    functions: Vec<u64>,
    spaces: [Arc<AddressSpace>; BASES.len()],
    kernel: Arc<AddressSpace>,
}

static PROGRAM: LazyLock<Program> = LazyLock::new(|| {
    let path = std::env::current_exe().unwrap();
    let bytes = std::fs::read(&path).unwrap();
    let elf = object::File::parse(&*bytes).unwrap();
    let text = elf.section_by_name(".text").unwrap();
    let shift = text.address() - text.file_range().unwrap().0;
    let functions = elf.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 200);
    let functions = functions.map(|symbol| symbol.address() - shift).collect();

    let file = File::open(&path).unwrap();
    let program = Code::of_elf(identify(&file).unwrap(), &path, file.into(), None);
    let symbols = KERNEL_SYMBOLS.map(|(at, name)| Symbol { offset: FileOffset(at), size: 0, name: name.into() });
    let kernel = Code::of_memory("kernel".into(), Memory { symbols: symbols.into(), ..Memory::of(KERNEL_CODE.into()) });

    let mut library = Library::default();
    let mut last_id = 0;
    let mut space_with = |code: &Code, start, length: usize| {
        let mut space = AddressSpace::default();
        last_id += 1;
        space.id = SpaceId(last_id);
        space.insert(space.resolve(Map::of(code, Thread::UNKNOWN, start, length as u64), Nanos(0), &mut library));
        Arc::new(space)
    };
    let spaces = BASES.map(|base| space_with(&program, Address(base), bytes.len()));
    let kernel = space_with(&kernel, KERNEL, KERNEL_CODE.len());
    Program { bytes, functions, spaces, kernel }
});

/// What a trace shows of a switch to another thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Switches {
    /// A timestamp, while tracing is off.
    Timed,
    /// Only that tracing comes on at another address than it went off.
    Untimed,
    /// The kernel's own flow.
    InKernel,
}

#[derive(Default)]
struct Trace {
    bytes: Vec<u8>,
    rules: Rules,
    schedule: Vec<Timeslice>,
    executed: Vec<(Thread, Address)>,
    /// The lengths at which a kernel could have published it.
    heads: Vec<usize>,
}

impl Trace {
    fn piece(&self, part: Range<usize>, replay: usize) -> Piece {
        let piece = Piece::whole(self.bytes[part].to_vec(), Arc::default());
        Piece { replay, rules: Arc::new(self.rules.clone()), schedule: self.schedule.clone().into(), ..piece }
    }

    fn whole(&self) -> Piece {
        self.piece(0..self.bytes.len(), 0)
    }
}

/// A CPU that switches between the threads, and takes their branches, at random.
struct Generator {
    rng: TestRng,
    switches: Switches,
    /// The file offsets of a few functions. With biased branches, paths repeat.
    functions: [u64; 4],
    encoder: Encoder,
    trace: Trace,
    time: u64,
    thread: usize,
    /// Where each thread goes on.
    ips: [Address; PROCESSES.len()],
    stacks: [Vec<Address>; PROCESSES.len()],
    /// The instructions that have run since the last one that needed a packet.
    since_packet: Vec<Address>,
}

fn generate(seed: [u8; 32], switches: Switches) -> Trace {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
    let functions = [(); 4].map(|()| PROGRAM.functions[rng.next_u64() as usize % PROGRAM.functions.len()]);
    let coarse_time = switches == Switches::Untimed;
    let rules = Rules { coarse_time, traces_kernel: switches == Switches::InKernel, ..Rules::default() };
    let mut generator = Generator {
        rng,
        switches,
        functions,
        encoder: Encoder::default(),
        trace: Trace { rules, ..Trace::default() },
        time: 1,
        thread: 0,
        ips: PROCESSES.map(|process| Address(BASES[process] + functions[0])),
        stacks: Default::default(),
        since_packet: Vec::new(),
    };
    generator.encoder.defers_tips = generator.one_in(2);
    generator.begin_timeslice();
    generator.encoder.psb(generator.now(), None);
    generator.encoder.enable(generator.ip(), Mode::Bits64);
    while generator.time < INSTRUCTIONS {
        generator.step();
    }
    generator.encoder.interrupt(generator.ip());
    generator.trace.bytes.extend(generator.encoder.take());
    generator.trace
}

impl Generator {
    fn below(&mut self, limit: usize) -> usize {
        self.rng.next_u64() as usize % limit
    }

    fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    fn now(&self) -> Tsc {
        Tsc::new(self.time).unwrap()
    }

    fn ip(&self) -> Address {
        self.ips[self.thread]
    }

    fn base(&self) -> u64 {
        BASES[PROCESSES[self.thread]]
    }

    fn any_function(&mut self) -> Address {
        Address(self.base() + self.functions[self.below(4)])
    }

    fn step(&mut self) {
        self.time += 1;
        let at = self.ip();
        let insn = Reader::new(&PROGRAM.bytes[(at.0 - self.base()) as usize..], Mode::Bits64).read();
        let Some(insn) = insn.ok().filter(|_| self.since_packet.len() <= 200) else { return self.interrupt(true) };
        if self.one_in(700) {
            let is_redirected = self.one_in(6);
            return self.interrupt(is_redirected);
        }
        if self.encoder.since_psb() > 500 {
            self.encoder.psb(self.now(), Some((at, Mode::Bits64)));
        } else if self.switches != Switches::Untimed && self.one_in(40) {
            self.encoder.time(self.now());
        }
        let next = at.plus(insn.length.into());
        let function = self.any_function();
        let to = match insn.class {
            Class::Conditional if (at.0 - self.base()).is_multiple_of(3) == self.one_in(8) => next,
            Class::Return if !self.one_in(30) => self.stacks[self.thread].pop().unwrap_or(function),
            Class::IndirectJump if self.one_in(4) => self.stacks[self.thread].first().copied().unwrap_or(next),
            class if class == Class::Return || class.is_indirect() => function,
            _ => next.plus(insn.displacement as u64),
        };
        if !matches!(insn.class, Class::Plain | Class::Jump | Class::Call | Class::CallNext | Class::CallOver) {
            self.since_packet.clear();
        } else if self.since_packet.contains(&to) {
            // No decoder can count the iterations of a loop that needs no packet.
            return self.interrupt(true);
        } else {
            self.since_packet.push(at);
        }
        if matches!(insn.class, Class::Call | Class::IndirectCall) {
            self.stacks[self.thread].push(next);
        }
        self.execute(at, insn.class, next, to);
        self.ips[self.thread] = to;
    }

    fn execute(&mut self, at: Address, class: Class, next: Address, to: Address) {
        self.encoder.branch(class, next, to, Mode::Bits64);
        self.trace.executed.push((self.trace.schedule.last().unwrap().thread, at));
    }

    /// Interrupts the thread, and may switch to another. One that `is_redirected` goes on elsewhere, as for a signal.
    fn interrupt(&mut self, is_redirected: bool) {
        let at = self.ip();
        self.since_packet.clear();
        if is_redirected {
            self.ips[self.thread] = self.any_function();
        }
        // Without a timestamp, a signal cannot be told from a switch.
        let is_switch = self.one_in(2) || (is_redirected && self.switches == Switches::Untimed);
        if self.switches == Switches::InKernel && !self.one_in(4) {
            return self.run_kernel(at, is_switch);
        }
        self.encoder.interrupt(at);
        self.trace.bytes.extend(self.encoder.take());
        // A piece that starts here does not know where tracing went off, which is all that shows an untimed switch.
        if !(is_switch && self.switches == Switches::Untimed) {
            self.trace.heads.push(self.trace.bytes.len());
        }
        if is_switch {
            // The timestamp lags, and lies between the two timeslices.
            if self.switches != Switches::Untimed {
                self.encoder.time(self.now());
            }
            self.switch();
            if self.ip() == at {
                self.ips[self.thread] = Address(self.base() + PROGRAM.functions[self.below(PROGRAM.functions.len())]);
            }
        }
        self.encoder.enable(self.ip(), Mode::Bits64);
    }

    fn run_kernel(&mut self, interrupted: Address, is_switch: bool) {
        let execute = |generator: &mut Generator, at, class, next, to| {
            generator.execute(KERNEL.plus(at), class, KERNEL.plus(next), KERNEL.plus(to));
        };
        self.encoder.interrupt_into(interrupted, KERNEL.plus(if is_switch { 0 } else { IRETQ }));
        if is_switch {
            execute(self, 0, Class::Call, 5, 12);
            execute(self, 12, Class::Return, 13, 5);
            execute(self, 5, Class::Call, IRETQ, 13);
            self.switch();
            execute(self, 13, Class::Return, 14, IRETQ);
        }
        self.execute(KERNEL.plus(IRETQ), Class::SystemReturn, KERNEL.plus(12), self.ip());
    }

    fn switch(&mut self) {
        self.trace.schedule.last_mut().unwrap().end = self.now();
        self.time += 5;
        self.thread = (self.thread + 1 + self.below(PROCESSES.len() - 1)) % PROCESSES.len();
        self.begin_timeslice();
    }

    fn begin_timeslice(&mut self) {
        let process = PROCESSES[self.thread];
        let thread = Thread { pid: Pid(process as u32), tid: Tid(self.thread as u32) };
        let timeslice = Timeslice::of(thread, Arc::clone(&PROGRAM.spaces[process]));
        self.trace.schedule.push(Timeslice { kernel: Arc::clone(&PROGRAM.kernel), start: self.now(), ..timeslice });
    }
}

fn walk(piece: Piece, detail: &Detail, sink: &mut impl Sink) {
    let mut blocks = Blocks::watching(detail.interest());
    blocks.prepare(&piece.patches, &blocks.renewal_for(&piece.patches));
    let mut walk = Walk::new(piece, Engine::Scalar);
    walk.begin(&mut blocks);
    while walk.step(&mut blocks, sink) {}
}

#[derive(Default)]
struct Listing(Vec<(Thread, Address)>, Vec<Loss>);

impl Sink for Listing {
    const LISTS: bool = true;

    fn lose(&mut self, outage: Outage, _: &[Timeslice]) {
        self.1.push(outage.loss);
    }

    fn execute(&mut self, Executed { who, address, bytes, mode, .. }: Executed<'_>) {
        self.0.extend(x86::instructions(address, bytes, mode).map(|(address, _)| (who.thread, address)));
    }
}

fn assert_lists_what_ran(trace: &Trace, pieces: impl IntoIterator<Item = Piece>) {
    let mut listing = Listing::default();
    for piece in pieces {
        walk(piece, &Detail::ALL_CALLS, &mut listing);
    }
    // Without timestamps, a signal and a switch can look alike. Two of the processes also have other code at one
    // address.
    if trace.rules.coarse_time && listing.1.contains(&Loss::UnknownThread) {
        let mut executed = trace.executed.iter();
        let has_run =
            |listed: &(Thread, Address)| executed.any(|ran| listed == ran || *listed == (Thread::UNKNOWN, ran.1));
        return assert!(listing.0.iter().all(has_run));
    }
    let difference = listing.0.iter().zip(&trace.executed).enumerate().find(|(_, (listed, ran))| listed != ran);
    assert_eq!(difference, None);
    assert_eq!(listing.0.len(), trace.executed.len());
}

fn assert_fast_equals_plain(trace: &Trace, detail: &Detail) {
    let mut tally = Tally::new(Some(Conversion::IDENTITY), trace.rules.window.clone(), detail.clone());
    walk(trace.whole(), detail, &mut tally);
    let plain = tally.take();
    try_generated_code().expect("the fast path is only the walker without it");
    // Each pass finds the code that the earlier ones have generated. In the last, that is thrown away time and again.
    let mut decoder = Decoder::new(Engine::best());
    decoder.watch(detail.interest());
    for pass in 0..4 {
        if pass == 3 {
            decoder.fast_path.forget();
            decoder.fast_path.code_bytes = Some(3000);
        }
        decoder.decode(trace.whole(), &mut tally);
        let fast = tally.take();
        if fast != plain {
            let [fast, plain] = [&fast, &plain].map(|runs| format!("{runs:#?}"));
            let difference = fast.lines().zip(plain.lines()).enumerate().find(|(_, (fast, plain))| fast != plain);
            panic!("pass {pass} differs from the walker at {difference:?}");
        }
    }
}

/// How often each instruction ran, and how often it was a conditional branch that was taken.
#[derive(Debug, Default, PartialEq)]
struct ByInstruction(BTreeMap<(FunctionId, u32), Times>);

impl ByInstruction {
    fn add(&mut self, place: Place, bytes: &[u8], mode: Mode, Times { ran, taken }: Times) {
        let mut last = place.offset;
        for (Address(start), _) in x86::instructions(Address(0), bytes, mode) {
            last = place.offset.wrapping_add(start as u32);
            self.0.entry((place.function, last)).or_default().ran += ran;
        }
        self.0.entry((place.function, last)).or_default().taken += taken;
    }
}

impl Sink for ByInstruction {
    const LISTS: bool = true;

    fn execute(&mut self, Executed { place, bytes, mode, .. }: Executed<'_>) {
        self.add(place, bytes, mode, Times { ran: 1, taken: 0 });
    }

    fn branch(&mut self, branch: Branch) {
        if branch.kind == BranchKind::Instruction(Class::Conditional) {
            self.add(branch.from.unwrap().place.unwrap(), &[], Mode::Bits64, Times { ran: 0, taken: 1 });
        }
    }
}

/// One decoder takes all `pieces`, and must count what a new walker lists for each.
fn assert_counts_equal_listing(pieces: impl IntoIterator<Item = Piece>, detail: &Detail) {
    let mut listed = ByInstruction::default();
    let mut decoder = Decoder::new(Engine::best());
    decoder.count_instructions(true);
    decoder.watch(detail.interest());
    for piece in pieces {
        walk(piece.clone(), detail, &mut listed);
        let mut tally = Tally::new(Some(Conversion::IDENTITY), piece.rules.window.clone(), detail.clone());
        decoder.decode(piece, &mut tally);
    }
    let mut counted = ByInstruction::default();
    for (stretch, times) in decoder.take_executions().iter() {
        counted.add(stretch.place, &stretch.bytes, stretch.mode, times);
    }
    assert_eq!(counted.0.iter().zip(&listed.0).find(|(counted, listed)| counted != listed), None);
    assert_eq!(counted.0.len(), listed.0.len());
}

fn traces() -> impl Strategy<Value = ([u8; 32], Switches)> {
    (any::<[u8; 32]>(), prop::sample::select(&[Switches::Timed, Switches::Untimed, Switches::InKernel]))
}

fn details() -> impl Strategy<Value = Detail> {
    let all = [Detail::FUNCTIONS, Detail::calls_of(&"*r*t*".into()), Detail::STACKS, Detail::ALL_CALLS, Detail::LINES];
    prop::sample::select([&all[..], &[Detail::ALL_CALLS.with_lines()]].concat())
}

fn windows() -> impl Strategy<Value = Range<Tsc>> {
    let part = (1..INSTRUCTIONS, 1..INSTRUCTIONS / 2);
    let part = part.prop_map(|(start, length)| Tsc::new(start).unwrap()..Tsc::new(start + length).unwrap());
    prop_oneof![2 => Just(Tsc::ALWAYS), 1 => part]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn the_fast_path_equals_the_walker((seed, switches) in traces(), window in windows(), detail in details()) {
        let mut trace = generate(seed, switches);
        trace.rules.window = window;
        assert_fast_equals_plain(&trace, &detail);
    }

    #[test]
    fn the_fast_path_equals_the_walker_on_damaged_traces(
        (seed, switches) in traces(),
        window in windows(),
        detail in details(),
        changes in prop::collection::vec(any::<(Index, u8)>(), 1..40),
    ) {
        let mut trace = generate(seed, switches);
        trace.rules.window = window;
        for (index, byte) in changes {
            *index.get_mut(&mut trace.bytes) = byte;
        }
        assert_fast_equals_plain(&trace, &detail);
    }

    #[test]
    fn counters_expand_to_what_the_walker_lists_instruction_by_instruction(
        (seed, switches) in traces(),
        window in windows(),
        detail in details(),
        left_out in 0..2 * PROCESSES.len() as u32,
        cut: Index,
        changes in prop::collection::vec(any::<(Index, u8)>(), 0..3),
    ) {
        let mut trace = generate(seed, switches);
        trace.rules.window = window;
        trace.rules.tids = trace.schedule.iter().map(|timeslice| timeslice.thread.tid).filter(|&tid| tid != Tid(left_out)).collect();
        let head = *cut.get(&trace.heads);
        let psb = PsbPlus::backwards(&trace.bytes[..head]).next().unwrap();
        for (index, byte) in changes {
            *index.get_mut(&mut trace.bytes) = byte;
        }
        let replayed = trace.piece(psb.start..trace.bytes.len(), head - psb.start);
        assert_counts_equal_listing(std::iter::repeat_n(trace.whole(), 2).chain([replayed]), &detail);
    }

    #[test]
    fn a_warm_decoder_follows_each_new_patch((seed, switches) in traces(), sites: [(Index, bool); 4]) {
        let trace = generate(seed, switches);
        let mut patches = Patches::default();
        let mut pieces = vec![trace.whole(); 2];
        for (site, changes_flow) in sites {
            let &(thread, address) = site.get(&trace.executed);
            let process = thread.pid.0 as usize;
            if address.is_kernel() {
                continue;
            }
            let old = &PROGRAM.bytes[(address.0 - BASES[process]) as usize..][..1];
            let new = if changes_flow { &[0xc3] } else { old };
            PROGRAM.spaces[process].poke(&mut patches, address, Tsc::new(INSTRUCTIONS / 2).unwrap(), old, new).unwrap();
            pieces.push(Piece { patches: Arc::new(patches.clone()), ..trace.whole() });
        }
        assert_counts_equal_listing(pieces, &Detail::FUNCTIONS);
    }

    #[test]
    fn a_decoder_takes_nothing_stale_from_one_piece_to_the_next((seed, switches) in traces(), detail in details()) {
        let trace = generate(seed, switches);
        let psbs: Vec<PsbPlus> = PsbPlus::backwards(&trace.bytes).collect();
        let mut decoder = Decoder::new(Engine::best());
        decoder.watch(detail.interest());
        let mut tally = Tally::new(Some(Conversion::IDENTITY), Tsc::ALWAYS, detail.clone());
        for [later, earlier] in psbs.array_windows() {
            let piece = trace.piece(earlier.start..later.end, 0);
            walk(piece.clone(), &detail, &mut tally);
            let plain = tally.take();
            decoder.decode(piece, &mut tally);
            prop_assert!(tally.take() == plain);
        }
    }

    #[test]
    fn pieces_add_up_to_what_each_thread_ran_wherever_they_are_cut((seed, switches) in traces(), cut: Index) {
        let trace = generate(seed, switches);
        assert_lists_what_ran(&trace, [trace.whole()]);

        let head = *cut.get(&trace.heads);
        let psb = PsbPlus::backwards(&trace.bytes[..head]).next().unwrap();
        let replayed = trace.piece(psb.start..trace.bytes.len(), head - psb.start);
        assert_lists_what_ran(&trace, [trace.piece(0..psb.end, 0), trace.piece(psb.start..head, 0), replayed]);
    }
}
