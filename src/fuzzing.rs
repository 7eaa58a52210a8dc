//! What the fuzz targets run, and the tests that keep what they found. Each must return, and without a panic.

use std::io::Write;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use crate::code::{AddressSpace, Library, SpaceId};
use crate::flow::{Blocks, Decoder, Piece, Rules, Timeslice, Walk};
use crate::profile::{Builder, Hindsight};
use crate::pt::clock::{Clock, Conversion, Rates};
use crate::pt::config::Config;
use crate::pt::errata::Errata;
use crate::pt::packet::PSB;
use crate::pt::scan::{Dialect, Engine, PsbPeriod, Scanner};
use crate::session::{Recording, file_records};
use crate::stacks::{Detail, Selection, Tally};
use crate::stream::{Code, Map, Memory, Setup, Symbol};
use crate::units::{Address, FileOffset, Nanos, Pid, Thread, Tid, Tsc};
use crate::view::dump::Dump;
use crate::view::listing::{Calls, Listing, Show};

/// Reads `bytes` as a perf.data file, in each way that a command does.
pub fn perf_data(bytes: &[u8]) {
    let mut file = tempfile::tempfile().expect("there is room for a file");
    file.write_all(bytes).expect("there is room for a file");
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let Ok(recording) = Recording::open(&path) else { return };
    let Ok((setup, file_records)) = file_records(path.as_ref()) else { return };
    let jobs = NonZeroUsize::MIN;
    recording.profile(jobs);
    recording.list(jobs, &mut Listing::new(std::io::sink(), Show::Branches, setup.clock()));
    recording.decode(jobs, Detail::ALL_CALLS, &mut Calls::new(std::io::sink(), setup.clock(), None)).report();
    recording.under("main").instructions(jobs, drop);
    let mut dump = Dump::new(std::io::sink(), &setup, false);
    file_records.for_each(|record| dump.file_record(&record).expect("a sink takes anything"));
}

fn dialect(model: u8) -> Dialect {
    Dialect { errata: Errata::of(6, model.into()), lacks_branches: model == 0, guests_pair_page_tables: false }
}

fn clock() -> Clock {
    Clock::new(Rates { tsc_per_ctc: (100, 1), max_nonturbo_ratio: 20 }, 3, None)
}

/// Holds each vector scanner to the scalar one. The first byte picks the processor.
pub fn packets(bytes: &[u8]) {
    let Some((&model, packets)) = bytes.split_first() else { return };
    let trace = [&PSB[..], &[0x02, 0x23], packets].concat();
    for engine in Engine::vectors() {
        let mut scalar = Scanner::new(Engine::Scalar, dialect(model), clock(), None);
        let mut vector = Scanner::new(engine, dialect(model), clock(), None);
        let (mut expected, mut found) = (PsbPeriod::default(), PsbPeriod::default());
        let mut goes_on = true;
        while goes_on {
            goes_on = scalar.scan(&trace, &mut expected);
            assert_eq!(vector.scan(&trace, &mut found), goes_on);
            assert!(found == expected);
        }
    }
}

const CODE_LENGTH: usize = 128;
/// Where the kernel has the same code as the processes.
const KERNEL: Address = Address(0xffff_8000_0000_0000);

/// Code in which a function starts every 16 bytes. In the kernel, the last two switch threads.
fn functions(bytes: &[u8; CODE_LENGTH]) -> Code {
    let names = ["0", "1", "2", "3", "4", "5", "__perf_event_task_sched_out", "__switch_to"];
    let symbol = |(index, name): (u64, &str)| Symbol { offset: FileOffset(16 * index), size: 0, name: name.into() };
    let symbols = (0..).zip(names).map(symbol).collect();
    Code::of_memory("code".into(), Memory { symbols, ..Memory::of(bytes.to_vec()) })
}

fn space_with(code: &Code, library: &mut Library, start: Address, id: u32) -> Arc<AddressSpace> {
    let mut space = AddressSpace::default();
    space.id = SpaceId(id);
    space.insert(space.resolve(Map::of(code, Thread::UNKNOWN, start, CODE_LENGTH as u64), Nanos(0), library));
    Arc::new(space)
}

/// Three threads alternate. Two have the code at address zero, and the third one function higher.
/// Each span ends 16 times later than the one before it, so that timestamps of any size fall in different ones.
fn schedule(code: &Code, library: &mut Library) -> Arc<[Timeslice]> {
    let spaces = [space_with(code, library, Address(0), 1), space_with(code, library, Address(16), 2)];
    let kernel = space_with(code, library, KERNEL, 3);
    let span = |index: u32| {
        let tid = index % 3;
        let pid = tid / 2;
        Timeslice {
            kernel: Arc::clone(&kernel),
            start: Tsc::order(Tsc::new(2 << (4 * index))),
            end: 16_u64.checked_pow(index + 1).and_then(Tsc::new).unwrap_or(Tsc::NEVER),
            ..Timeslice::of(Thread { pid: Pid(pid), tid: Tid(tid) }, Arc::clone(&spaces[pid as usize]))
        }
    };
    (0..16).map(span).collect()
}

/// Holds the fast path to the walker. The input is a byte that picks the processor, a byte of options, 128 bytes of
/// code, and then packets. The flow starts at address zero.
pub fn flow(bytes: &[u8]) {
    let Some((&[model, options], rest)) = bytes.split_first_chunk() else { return };
    let Some((code, packets)) = rest.split_first_chunk() else { return };
    let [follows_calls, has_threads, coarse_time, traces_kernel, has_window, is_flat] =
        std::array::from_fn(|bit| options >> bit & 1 != 0);
    let flat = if follows_calls { Detail::calls_of(&"1".into()) } else { Detail::FUNCTIONS };
    let detail = if is_flat { flat } else { flat.with_stacks() };
    let window = if has_window { Tsc::order(Tsc::new(1 << 10))..Tsc::order(Tsc::new(1 << 42)) } else { Tsc::ALWAYS };
    let mut tally = Tally::new(Some(Conversion::IDENTITY), window.clone(), detail.clone());

    let code = functions(code);
    let mut library = Library::default();
    let object = library.object(&code);
    let space = space_with(&code, &mut library, Address(0), 1);
    let rules =
        Rules { dialect: dialect(model), guest_code: true, coarse_time, traces_kernel, window, ..Rules::default() };
    // PSBEND, and a TIP.PGE to address zero.
    let trace = [&PSB[..], &[0x02, 0x23, 0x31, 0, 0], packets].concat();
    let mut piece = Piece { clock: clock(), rules: Arc::new(rules), ..Piece::whole(trace, space) };
    if has_threads {
        piece.schedule = schedule(&code, &mut library);
    }

    let mut blocks = Blocks::watching(detail.interest());
    let mut walk = Walk::new(piece.clone(), Engine::Scalar);
    walk.begin(&mut blocks);
    while walk.step(&mut blocks, &mut tally) {}
    let plain = tally.take();
    let mut decoder = Decoder::new(Engine::best());
    decoder.watch(detail.interest());
    decoder.decode(piece, &mut tally);
    assert!(tally.take() == plain);

    let mut builder =
        Builder::new(&Setup::new(Config::minimal(), String::new()), &Selection::default(), Hindsight::None);
    builder.profile.catalog.add(object);
    for index in (0..).take_while(|&index| plain.time(index).is_some()) {
        builder.apply(&plain, index, None, &mut ());
    }
    builder.finish(&mut ()).report();
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::select;
    use proptest::test_runner::RngSeed;

    use super::{CODE_LENGTH, KERNEL, PSB};

    /// Instructions of even lengths, so that most even addresses start one. Most of them branch.
    fn code() -> impl Strategy<Value = Vec<u8>> {
        let short = |opcode: u8| (-12..12_i8).prop_map(move |distance| [opcode, (2 * distance) as u8]);
        // NOP, RET, an indirect CALL and JMP, SYSCALL and IRETQ.
        let common = select(&[[0x66, 0x90], [0xf3, 0xc3], [0xff, 0xd0], [0xff, 0xe0], [0x0f, 0x05], [0x48, 0xcf]]);
        let call = (-12..12_i32).prop_map(|distance| [&[0x48, 0xe8][..], &(2 * distance).to_le_bytes()].concat());
        // PTWRITE, MOV to CR3 and VMRESUME.
        let rare = select(&[[0xf3, 0x0f, 0xae, 0xe0], [0x48, 0x0f, 0x22, 0xd8], [0x48, 0x0f, 0x01, 0xc3]]);
        let instruction = prop_oneof![
            12 => common.prop_map(Vec::from),
            4 => short(0x75).prop_map(Vec::from),
            1 => short(0xeb).prop_map(Vec::from),
            1 => call,
            1 => rare.prop_map(Vec::from),
        ];
        prop::collection::vec(instruction, CODE_LENGTH / 2).prop_map(|code| code.concat()[..CODE_LENGTH].to_vec())
    }

    /// A TIP, TIP.PGE, TIP.PGD or FUP with an address in the code, often that of a function.
    fn ip_packet(header: u8) -> impl Strategy<Value = Vec<u8>> {
        let offset = prop_oneof![(0..8_u64).prop_map(|index| 16 * index), (0..64_u64).prop_map(|index| 2 * index)];
        (select(&[0, 0, KERNEL.0]), offset)
            .prop_map(move |(base, offset)| [&[0x60 | header][..], &(base + offset).to_le_bytes()[..6]].concat())
    }

    fn packet() -> impl Strategy<Value = Vec<u8>> {
        let [tip, pge, pgd, fup] = [0x0d, 0x11, 0x01, 0x1d];
        let tsc =
            || (0..56_u32, 1..16_u64).prop_map(|(shift, time)| (time << shift << 8 | 0x19).to_le_bytes().to_vec());
        let off =
            prop_oneof![Just(vec![pgd]), ip_packet(pgd), ip_packet(fup).prop_map(move |fup| [fup, vec![pgd]].concat())];
        // OVF, PTW, PIP in and out of a guest, MODE.TSX for an abort, MODE.Exec for 32 and 64 bits.
        let rare: [&[u8]; 8] = [
            &[0x02, 0xf3],
            &[0x02, 0x12, 1, 2, 3, 4],
            &[0x02, 0x43, 1, 1, 0, 0, 0, 0],
            &[0x02, 0x43, 1, 2, 0, 0, 0, 0],
            &[0x02, 0x43, 0, 1, 0, 0, 0, 0],
            &[0x99, 0x22],
            &[0x99, 0x02],
            &[0x99, 0x01],
        ];
        prop_oneof![
            20 => (2..16_u8).prop_map(|bits| vec![bits << 1]),
            30 => ip_packet(tip),
            3 => (ip_packet(fup), ip_packet(tip)).prop_map(|(fup, tip)| [fup, tip].concat()),
            3 => (off, ip_packet(pge)).prop_map(|(off, on)| [off, on].concat()),
            2 => tsc(),
            1 => (tsc(), ip_packet(fup)).prop_map(|(tsc, fup)| [&PSB[..], &tsc, &fup, &[0x02, 0x23]].concat()),
            3 => select(rare.map(Vec::from).to_vec()),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..Default::default() })]

        #[test]
        fn the_flow_target_passes_on_plausible_input(model: u8, options: u8, code in code(), packets in prop::collection::vec(packet(), 0..200)) {
            super::flow(&[vec![model, options], code, packets.concat()].concat());
        }
    }

    #[test]
    fn generated_code_equals_the_walker_past_the_deepest_stack() {
        // Function 0 is `jne 1f; ret; 1: call 1; ret`. Function 1 jumps to function 0, or else calls it.
        let mut code = [0x90; CODE_LENGTH];
        code[..9].copy_from_slice(&[0x75, 1, 0xc3, 0xe8, 8, 0, 0, 0, 0xc3]);
        let (descent, turn, ascent) = (vec![0xfe; 30_000], vec![0x04], vec![0xfe; 30_000]);
        for second in [&[0xeb, 0xee][..], &[0xe8, 0xeb, 0xff, 0xff, 0xff, 0xc3]] {
            code[16..][..second.len()].copy_from_slice(second);
            for options in [0, 1, 0x20, 0x21] {
                super::flow(&[&[0, options], &code[..], &descent, &turn, &ascent].concat());
            }
        }
    }

    #[test]
    fn what_fuzzing_has_found_stays_mended() {
        let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fuzz/found");
        let mut count = 0;
        for entry in folder.read_dir().unwrap().map(Result::unwrap) {
            let bytes = std::fs::read(entry.path()).unwrap();
            match entry.file_name().to_str().unwrap().split('-').next().unwrap() {
                "perf_data" => super::perf_data(&bytes),
                "packets" => super::packets(&bytes),
                _ => super::flow(&bytes),
            }
            count += 1;
        }
        assert_ne!(count, 0);
    }
}
