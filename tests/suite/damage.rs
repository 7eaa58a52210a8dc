//! Recordings whose code is damaged or out of reach. Each gap must name the true cause.

use std::fs;
use std::num::NonZeroUsize;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use ptscope::{Cause, Recording};

use crate::support::Scratch;

/// The stored copy of `loop`, in a recording from which the original has gone.
fn with_stored_copy() -> (Scratch, String) {
    let scratch = Scratch::new();
    scratch.build("loop", "loop.S", "-DROUNDS=10").sh("ptscope record --software -- ./loop; rm loop").succeeded();
    let copy = scratch.sh("grep -rl spin ptscope.data/buildid").stdout.trim().to_owned();
    (scratch, copy)
}

#[test]
fn a_damaged_elf_file_is_called_that() {
    // Within the file's header, and within its code.
    for size in [20, 4100] {
        let (scratch, copy) = with_stored_copy();
        scratch.sh(&format!("truncate -s {size} {copy}")).succeeded();
        scratch.report("").only_missing_code(&["/loop is a damaged ELF file"]);
    }
}

#[test]
fn a_stored_copy_of_another_build_is_not_called_damaged() {
    let (scratch, copy) = with_stored_copy();
    scratch.sh(&format!("cp /bin/true {copy}")).succeeded();
    let report = scratch.report("");
    assert!(report.gaps("code-mismatch")[0]["detail"].as_str().unwrap().contains("has another build-id"));
}

#[test]
fn a_file_that_was_replaced_before_it_could_be_saved_is_called_that() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "kill -STOP \\$PPID; ./loop; mv other loop; kill -CONT \\$PPID";
    scratch.build("loop", "loop.S", "-DROUNDS=10").build("other", "loop.S", "-DROUNDS=11");
    scratch.lab("", &format!("ptscope record -- sh -c \"{script}\"")).succeeded().said("/loop was replaced");
    let report = scratch.report("");
    assert!(report.list("warnings")[0].as_str().unwrap().contains("/loop was replaced before it could be read"));
    assert_eq!(report.of("spin", "instructions"), 0);
}

#[test]
fn an_export_never_writes_over_its_input() {
    let (scratch, copy) = with_stored_copy();
    let before = scratch.report("");
    scratch.sh("ln ptscope.data/data linked").succeeded();
    for output in ["ptscope.data/data", "linked", &copy] {
        for input in ["ptscope.data", "ptscope.data/data"] {
            let export = format!("ptscope export --format folded -i {input} -o {output}");
            assert!(scratch.sh(&export).said("is part of the input").status != 0);
        }
    }
    assert_eq!(scratch.report(""), before);
    scratch.sh("for twice in 1 2; do ptscope export --format folded -o ptscope.data/folded.txt; done").succeeded();
}

#[test]
fn too_few_descriptors_are_called_that() {
    let (scratch, _) = with_stored_copy();
    // The three standard streams and the recording's `data`.
    let reports = scratch.sh("prlimit --nofile=4:4 ptscope report --json").succeeded().json_lines();
    let gaps = reports[0].gaps("missing-code");
    assert!(gaps[0]["detail"].as_str().unwrap().contains("/loop cannot be opened, because too many files"), "{gaps:?}");
    assert!(gaps[0]["remedy"].as_str().unwrap().contains("ulimit -n"));
}

#[test]
fn a_recording_needs_no_descriptor_for_each_of_its_objects() {
    let scratch = Scratch::new();
    let programs: Vec<String> = (1..=30).map(|rounds| format!("./loop{rounds}")).collect();
    for (program, rounds) in programs.iter().zip(1..) {
        scratch.build(program, "loop.S", &format!("-DROUNDS={rounds}"));
    }
    scratch.sh(&format!("ptscope record --software -- sh -c '{}'", programs.join("; "))).succeeded();
    let reports = scratch.sh("prlimit --nofile=16:16 ptscope report --json --jobs 2").succeeded().json_lines();
    assert_eq!((reports[0].list("gaps").len(), reports[0].of("spin", "calls")), (0, 30));
}

#[test]
fn the_library_leaves_its_callers_limits_alone() {
    let (scratch, _) = with_stored_copy();
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard - 1, hard).unwrap();
    let report = Recording::open(scratch.path("ptscope.data")).unwrap().profile(NonZeroUsize::MIN);
    assert_eq!(report.totals.instructions, 3 * 10 + 9);
    assert_eq!(getrlimit(Resource::RLIMIT_NOFILE).unwrap(), (hard - 1, hard));
}

#[test]
fn a_cut_anywhere_in_late_code_is_a_corrupt_gap() {
    let scratch = Scratch::new();
    scratch.build("generated", "generated.c", "-static");
    scratch.sh("ptscope record --software -- ./generated dumped; rm jit-*.dump").succeeded();
    let whole = scratch.report("");
    assert_eq!((whole.of("first", "calls"), whole.of("second", "calls"), whole.list("gaps").len()), (100, 50, 0));

    let path = scratch.path("ptscope.data/late-code");
    let bytes = fs::read(&path).unwrap();
    let is_corrupt = || {
        let report = Recording::open(scratch.path("ptscope.data")).unwrap().profile(NonZeroUsize::MIN);
        report.gaps.iter().filter(|gap| gap.cause == Cause::Corrupt && gap.detail.contains("`late-code`")).count() == 1
    };
    // The last 2,000 bytes hold both of the jitdump's functions, whatever comes before them.
    for length in bytes.len().saturating_sub(2000)..bytes.len() {
        fs::write(&path, &bytes[..length]).unwrap();
        assert!(is_corrupt(), "cut at {length}");
    }
    fs::write(&path, &bytes[..bytes.len() - 5]).unwrap();
    let cut = scratch.report("");
    assert_eq!((cut.of("first", "calls"), cut.of("second", "calls")), (100, 0));
    fs::remove_file(&path).unwrap();
    assert!(is_corrupt());
}
