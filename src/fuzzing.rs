//! What the fuzz targets run, and the tests that keep what they found. Each must return, and without a panic.

use std::io::Write;
use std::num::NonZeroUsize;
use std::os::fd::AsRawFd;
use std::sync::Arc;

use crate::code::AddressSpace;
use crate::flow::{Blocks, Decoder, Piece, Rules, Walk};
use crate::profile::{Profile, Selection, Tally};
use crate::pt::clock::{Clock, Conversion, Rates};
use crate::pt::config::Config;
use crate::pt::errata::Errata;
use crate::pt::packet::PSB;
use crate::pt::scan::{Dialect, Engine, PsbPeriod, Scanner};
use crate::session::{Places, Recording, file_records};
use crate::stream::{Code, Memory, Setup, Symbol};
use crate::units::{Address, FileOffset, Tsc};
use crate::view::dump::Dump;
use crate::view::listing::{Calls, Listing, Show};

/// Reads `bytes` as a perf.data file, in each way that a command does.
pub fn perf_data(bytes: &[u8]) {
    let mut file = tempfile::tempfile().expect("there is room for a file");
    file.write_all(bytes).expect("there is room for a file");
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let open = || Recording::open_with(path.as_ref(), Places::default(), Selection::default());
    let (Ok(profiled), Ok(listed), Ok((setup, file_records))) = (open(), open(), file_records(path.as_ref())) else {
        return;
    };
    profiled.decode(NonZeroUsize::MIN, Some(&mut Calls::new(std::io::sink(), setup.clock()))).report();
    listed.list(&mut Listing::new(std::io::sink(), Show::Branches, setup.clock(), Selection::default()));
    let mut dump = Dump::new(std::io::sink(), &setup, false);
    file_records.for_each(|record| dump.file_record(&record).expect("a sink takes anything"));
}

fn dialect(model: u8) -> Dialect {
    Dialect { errata: Errata::of(6, model.into()), lacks_branches: model == 0, guests_pair_page_tables: false }
}

fn clock() -> Clock {
    Clock::new(Rates { tsc_per_ctc: (100, 1), max_nonturbo_ratio: 20 }, 3, None)
}

/// Holds the vector scanner to the scalar one. The first byte picks the processor.
pub fn packets(bytes: &[u8]) {
    let Some((&model, packets)) = bytes.split_first() else { return };
    let trace = [&PSB[..], &[0x02, 0x23], packets].concat();
    let [mut scalar, mut vector] = [Engine::Scalar, Engine::best()]
        .map(|engine| (Scanner::new(engine, dialect(model), clock(), None), PsbPeriod::default()));
    loop {
        let goes_on = scalar.0.scan(&trace, &mut scalar.1);
        assert!(vector.0.scan(&trace, &mut vector.1) == goes_on && scalar.1 == vector.1);
        if !goes_on {
            return;
        }
    }
}

/// Holds the fast path to the walker. After the processor come 128 bytes of code, at address zero, and then packets.
pub fn flow(bytes: &[u8]) {
    let Some(([model, code @ ..], packets)) = bytes.split_first_chunk::<129>() else { return };
    let symbols = (0..8).map(|index| Symbol { offset: FileOffset(16 * index), size: 0, name: index.to_string() });
    let code = Code::of_memory("code".into(), Memory { symbols: symbols.collect(), ..Memory::of(code.to_vec()) });
    let (space, object) = AddressSpace::of(code, Address(0), 128);
    let rules = Arc::new(Rules { dialect: dialect(*model), guest_code: true, ..Rules::default() });
    let piece =
        Piece { clock: clock(), rules, ..Piece::whole([&PSB[..], &[0x02, 0x23, 0x31, 0, 0], packets].concat(), space) };

    let (mut tally, mut blocks) =
        (Tally::new(Some(Conversion::IDENTITY), Tsc::ALWAYS, model & 1 != 0), Blocks::default());
    let (mut walk, mut decoder) = (Walk::new(piece.clone(), Engine::Scalar), Decoder::new(Engine::best()));
    while walk.step(&mut blocks, &mut tally) {}
    let plain = tally.take();
    decoder.decode(piece, &mut tally);
    assert!(tally.take() == plain);

    let mut profile = Profile::new(Setup::new(Config::minimal(), String::new()), Selection::default());
    profile.catalog.add(object);
    (0..)
        .take_while(|&index| plain.time(index).is_some())
        .for_each(|index| profile.apply(&plain, index, None, &mut ()));
    profile.report();
}

#[cfg(test)]
mod tests {
    #[test]
    fn what_fuzzing_has_found_stays_mended() {
        let (folder, mut count) = (std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fuzz/found"), 0);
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
