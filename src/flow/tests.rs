//! Holds the fast path to the walker, on random walks through this test program's own code.

use std::fs::File;
use std::sync::{Arc, LazyLock};

use object::{Object, ObjectSymbol, SymbolKind};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};

use super::*;
use crate::code::{AddressSpace, identify};
use crate::profile::Tally;
use crate::pt::clock::Conversion;
use crate::pt::encode::Encoder;
use crate::pt::sync::PsbPlus;
use crate::stream::Code;
use crate::units::{Address, Tsc};
use crate::x86::{self, Class, Mode, Reader};

const BASE: u64 = 0x5555_0000_0000;

struct Program {
    bytes: Vec<u8>,
    functions: Vec<Address>,
    space: Arc<AddressSpace>,
}

/// The file is mapped whole, so an address is `BASE` plus a file offset.
static PROGRAM: LazyLock<Program> = LazyLock::new(|| {
    let path = std::env::current_exe().unwrap();
    let (bytes, file) = (std::fs::read(&path).unwrap(), File::open(&path).unwrap());
    let elf = object::File::parse(&*bytes).unwrap();
    let text = elf.section_by_name(".text").unwrap();
    let shift = object::ObjectSection::address(&text) - object::ObjectSection::file_range(&text).unwrap().0;
    let functions = elf.symbols().filter(|symbol| symbol.kind() == SymbolKind::Text && symbol.size() > 200);
    let functions = functions.map(|symbol| Address(BASE + symbol.address() - shift)).collect();

    let code = Code::of_elf(identify(&file).unwrap(), &path, file.into(), None);
    let (space, _) = AddressSpace::of(code, Address(BASE), bytes.len() as u64);
    Program { bytes, functions, space }
});

/// A trace, the addresses that it stands for, and the lengths at which a kernel could have published it.
fn generate(seed: [u8; 32]) -> (Vec<u8>, Vec<Address>, Vec<usize>) {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
    let mut below = move |limit: usize| rng.next_u64() as usize % limit;
    // Few functions and biased branches, so that paths repeat and tables widen.
    let functions: Vec<Address> = (0..4).map(|_| PROGRAM.functions[below(PROGRAM.functions.len())]).collect();
    let (mut encoder, mut trace, mut executed, mut heads) = (Encoder::default(), Vec::new(), Vec::new(), Vec::new());
    let (mut at, mut stack, mut time, mut since_evidence) = (functions[0], Vec::new(), 1, Vec::new());
    encoder.psb(Tsc::new(time).unwrap(), None);
    encoder.enable(at, Mode::Bits64);
    for _ in 0..30_000 {
        time += 1;
        let insn = Reader::new(&PROGRAM.bytes[(at.0 - BASE) as usize..], Mode::Bits64).read();
        // No decoder can count the turns of a loop that needs no packet.
        let is_stuck = insn.is_err() || since_evidence.len() > 200;
        if is_stuck || below(2000) == 0 {
            encoder.interrupt(at);
            trace.extend(encoder.take());
            heads.push(trace.len());
            at = if is_stuck || below(3) == 0 { functions[below(4)] } else { at };
            encoder.enable(at, Mode::Bits64);
            since_evidence.clear();
            continue;
        }
        if encoder.since_psb() > 500 {
            encoder.psb(Tsc::new(time).unwrap(), Some((at, Mode::Bits64)));
        } else if below(40) == 0 {
            encoder.time(Tsc::new(time).unwrap());
        }
        let insn = insn.unwrap();
        let next = at.plus(insn.length.into());
        let target = next.plus(insn.displacement as u64);
        let to = match insn.class {
            Class::Conditional if at.0.is_multiple_of(3) == (below(8) == 0) => next,
            Class::Return if below(30) != 0 => stack.pop().unwrap_or(functions[0]),
            Class::IndirectJump if below(4) == 0 => stack.first().copied().unwrap_or(next),
            class if class == Class::Return || class.is_indirect() => functions[below(4)],
            _ => target,
        };
        if matches!(insn.class, Class::Call | Class::IndirectCall) {
            stack.push(next);
        }
        match insn.class {
            Class::Plain | Class::Jump | Class::Call | Class::CallNext | Class::CallOver
                if since_evidence.contains(&to) =>
            {
                since_evidence.resize(1000, at);
                continue;
            }
            Class::Plain | Class::Jump | Class::Call | Class::CallNext | Class::CallOver => since_evidence.push(at),
            _ => since_evidence.clear(),
        }
        encoder.branch(insn.class, next, to, Mode::Bits64);
        executed.push(std::mem::replace(&mut at, to));
    }
    encoder.interrupt(at);
    trace.extend(encoder.take());
    (trace, executed, heads)
}

fn piece(bytes: &[u8], replay: usize) -> Piece {
    Piece { replay, ..Piece::whole(bytes.to_vec(), Arc::clone(&PROGRAM.space)) }
}

fn walk(piece: Piece, sink: &mut impl Sink) {
    let (mut walk, mut blocks) = (Walk::new(piece, Engine::Scalar), Blocks::default());
    walk.replay(&mut blocks);
    while walk.step(&mut blocks, sink) {}
}

#[derive(Default)]
struct Listing(Vec<Address>);

impl Sink for Listing {
    const LISTS: bool = true;

    fn execute(&mut self, Executed { address, bytes, mode, .. }: Executed<'_>) {
        self.0.extend(x86::instructions(address, bytes, mode).map(|(address, _)| address));
    }
}

fn assert_fast_equals_plain(trace: &[u8]) {
    let (mut tally, mut decoder) =
        (Tally::new(Some(Conversion::IDENTITY), Tsc::ALWAYS, true), Decoder::new(Engine::best()));
    walk(piece(trace, 0), &mut tally);
    let plain = tally.take();
    for pass in 0..6 {
        decoder.decode(piece(trace, 0), &mut tally);
        let fast = tally.take();
        if fast != plain {
            let (fast, plain) = (format!("{fast:#?}"), format!("{plain:#?}"));

            let difference = fast.lines().zip(plain.lines()).enumerate().find(|(_, (fast, plain))| fast != plain);
            panic!("pass {pass} differs from the walker at {difference:?}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn the_fast_path_equals_the_walker(seed: [u8; 32]) {
        assert_fast_equals_plain(&generate(seed).0);
    }

    #[test]
    fn the_fast_path_equals_the_walker_on_damaged_traces(seed: [u8; 32], changes in prop::collection::vec(any::<(Index, u8)>(), 1..40)) {
        let mut trace = generate(seed).0;
        for (index, byte) in changes {
            *index.get_mut(&mut trace) = byte;
        }
        assert_fast_equals_plain(&trace);
    }

    #[test]
    fn pieces_add_up_to_the_whole_wherever_they_are_cut(seed: [u8; 32], cut: Index) {
        let (trace, executed, heads) = generate(seed);
        let listed = |pieces: &[(&[u8], usize)]| {
            let mut listing = Listing::default();
            pieces.iter().for_each(|&(bytes, replay)| walk(piece(bytes, replay), &mut listing));
            listing.0
        };
        prop_assert!(listed(&[(&trace, 0)]) == executed);

        let head = *cut.get(&heads);
        let psb = PsbPlus::backwards(&trace[..head]).next().unwrap();
        let pieces = [(&trace[..psb.end], 0), (&trace[psb.start..head], 0), (&trace[psb.start..], head - psb.start)];
        prop_assert!(listed(&pieces) == executed);
    }
}
