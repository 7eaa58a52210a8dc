//! Exit statuses, formats and bad input.

use std::fs;
use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use linux_perf_data::{PerfFileReader, PerfFileRecord};

use crate::support::Scratch;

const LENGTH: u64 = 3 * 5000 + 9;

fn with_recording() -> Scratch {
    let scratch = Scratch::new();
    scratch.build("loop", "loop.S", "-DROUNDS=5000").sh("ptscope record --software -- ./loop").succeeded();
    scratch
}

#[test]
fn statuses_tell_our_failures_from_the_commands() {
    let scratch = Scratch::new();
    scratch.sh("touch plain").succeeded();
    let cases = [
        ("record --software -- ./absent", 127, "cannot run `./absent`"),
        ("live --software -- ./plain", 126, "Permission denied"),
        ("record", 125, "nothing to trace"),
        ("live", 125, "nothing to trace"),
        ("live -i x -a", 125, "cannot be used with"),
        ("record --software -p 1", 125, "cannot be used with"),
        ("record -p 4194999", 125, "no process 4194999"),
        ("record -e cycles -- true", 125, "not a term of intel_pt"),
        ("record --aux-size 3 -- true", 125, "from 4K to 1G"),
        ("report --jobs 0", 2, "from 1 to 256"),
        ("report", 1, "ptscope.data does not exist"),
        ("report -i plain", 1, "not a perf.data file"),
        ("script -i .", 1, "not a recording"),
    ];
    for (arguments, status, message) in cases {
        scratch.sh(&format!("ptscope {arguments}")).exited(status).said(message);
    }
    assert_eq!(scratch.sh("ls -A").stdout, "plain\n");
}

#[test]
fn the_json_has_the_fields_of_the_contract() {
    let scratch = with_recording();
    let report = scratch.report("");
    let symbol = scratch.sh("nm loop | sed -n 's/^0*\\(.*\\) t spin/0x\\1/p'").stdout;
    let build_id = scratch.sh("readelf -n loop | sed -n 's/.*Build ID: //p'").stdout;
    let spin = &report.list("functions")[0];
    let expected = serde_json::json!({
        "name": "spin", "object": scratch.path("loop"), "build_id": build_id.trim(), "address": symbol.trim(),
        "short_name": "spin", "aliases": [], "entered_from": null,
        "section": ".text", "space": "user", "vm": null, "instructions": LENGTH - 8, "calls": 1,
        "self_ns": spin["self_ns"].as_u64().unwrap(), "total_ns": spin["self_ns"], "total_is_lower_bound": false,
        "elapsed_ns": spin["elapsed_ns"].as_u64().unwrap(), "elapsed_is_lower_bound": false,
        "cycles": null, "ipc": null, "vm_exits": null, "vm_exit_ns": null,
    });
    assert_eq!(spin, &expected);
    assert_eq!(report.0["version"], 1);
    assert_eq!(report.list("threads")[0]["comm"], "loop");
    assert_eq!(
        scratch.sh("ptscope export --format folded").stdout,
        format!("loop;_start 8\nloop;_start;spin {}\n", LENGTH - 8)
    );
}

#[test]
fn code_without_symbols_is_shown_as_object_and_offset() {
    let scratch = Scratch::new();
    let address =
        scratch.build("calls", "calls.c", "-static").sh("nm calls | sed -n 's/^0*\\(.*\\) T counted/\\1/p'").stdout;
    scratch.sh("strip calls; ptscope record --software -- ./calls 25").succeeded();
    assert_eq!(scratch.report("").of(&format!("calls+0x{}", address.trim()), "calls"), 100);
}

#[test]
fn exports_keep_names_as_text_and_a_timeline_keeps_to_its_size() {
    let scratch = Scratch::new();
    let record = "objcopy '--redefine-sym=counted=<b>&' calls; ptscope record --software -- ./calls 100";
    scratch.build("calls", "calls.c", "-static").sh(record).succeeded();
    let own = scratch.report("").of("<b>&", "instructions");
    let svg = scratch.sh("ptscope export --format svg").succeeded().stdout;
    assert!(svg.contains(&format!("<title>&lt;b&gt;&amp; ({own} instructions")) && !svg.contains("<b>"));
    scratch.sh("ptscope export --format pprof | zcat | grep -q '<b>&'").succeeded();
    assert_eq!(scratch.sh("ptscope export --format perfetto | grep -ao '<b>&' | wc -l").stdout, "400\n");
    scratch.sh("ptscope export --format perfetto --max-size 5KB -o small").succeeded().said("dropped the shortest");
    assert!((4000..=5000).contains(&fs::metadata(scratch.path("small")).unwrap().len()));
}

#[test]
fn every_command_has_examples_a_manual_page_and_completions() {
    let scratch = Scratch::new();
    let completions = scratch.sh("ptscope man -o man; ptscope completions bash").succeeded().stdout;
    for command in ["check", "record", "live", "report", "script", "dump", "export", "explain", "diff", "kcore"] {
        let help = scratch.sh(&format!("ptscope {command} --help")).succeeded().stdout;
        assert!(help.split_once("Example").unwrap().1.contains(&format!("ptscope {command}")), "{help}");
        assert!(scratch.read(&format!("man/ptscope-{command}.1")).contains("Example"), "{command}");
        assert!(completions.contains(&format!("ptscope,{command})")), "{command}");
    }
}

#[test]
fn verbose_logs_each_stage_wherever_the_flag_stands() {
    let scratch = Scratch::new();
    scratch.build("loop", "loop.S", "-DROUNDS=5");
    let live = scratch.sh("ptscope -v live --software -o ptscope.data -- ./loop").succeeded().stderr;
    let report = scratch.sh("ptscope report -v").succeeded().stderr;
    for (log, stages) in
        [(live, "drain collect copy sequence decode merge view"), (report, "read sequence decode merge")]
    {
        for stage in stages.split(' ') {
            assert!(log.contains(&format!("stage{{name={stage}}}")), "{stage} is not in:\n{log}");
        }
    }
    scratch.sh("ptscope -v record").exited(125);
}

#[test]
fn a_closed_pipe_ends_a_listing_quietly() {
    let output = with_recording().sh("(ptscope script --show branches; echo $? >&2) | head -n 1").succeeded();
    assert!(output.stdout.contains("begin") && output.stdout.contains("_start+0x0"), "{}", output.stdout);
    assert_eq!(output.stderr, "0\n");
}

#[test]
fn an_empty_listing_says_why() {
    let scratch = with_recording();
    let script = |flags: &str| scratch.sh(&format!("ptscope script {flags}")).succeeded();
    assert_eq!(script("--tid 1 --space user").said("passes --tid and --space").stdout, "");
    assert_eq!(script("--show ptwrite").said("nothing of this kind").stdout, "");
    assert!(!script("--show insns").stderr.contains("nothing"));
}

#[test]
fn a_piped_live_view_prints_plain_frames() {
    let frames = with_recording().sh("ptscope live -i ptscope.data --interval 1h").succeeded().stdout;
    assert!(frames.starts_with("interval 1: ./loop\nsource: software"), "{frames}");
    assert!(frames.contains("15,001") && !frames.contains('\x1b'), "{frames}");
}

#[test]
fn code_is_found_by_build_id_and_another_build_is_never_used() {
    let scratch = with_recording();
    scratch.sh("mv ptscope.data/buildid elsewhere").succeeded();
    assert_eq!(scratch.report("").exact_instructions(), LENGTH);
    scratch.build("loop", "loop.S", "-DROUNDS=5001");
    let other_build = scratch.report("");
    assert_eq!((other_build.instructions(), other_build.gaps("code-mismatch").len()), (0, 1));
    scratch.sh("rm loop").succeeded();
    assert!(scratch.report("").gaps("missing-code")[0]["detail"].as_str().unwrap().contains("/loop was not found"));
    assert_eq!(scratch.report("--buildid-dir elsewhere").exact_instructions(), LENGTH);
}

#[test]
fn stored_code_that_is_no_instruction_or_another_one_is_a_gap_that_says_which() {
    let scratch = with_recording();
    let path = scratch.sh("grep -rl spin ptscope.data/buildid").stdout;
    let whole = fs::read(scratch.path(path.trim())).unwrap();
    // The loop's `jnz`, as an opcode that 64-bit code lacks, and as `jmp *%rax`.
    let at = whole.windows(3).position(|bytes| bytes == [0x75, 0xf7, 0xc3]).unwrap();
    for (bytes, cause) in [([0x06, 0x06], "unknown-instruction"), ([0xff, 0xe0], "code-mismatch")] {
        fs::write(scratch.path(path.trim()), [&whole[..at], &bytes, &whole[at + 2..]].concat()).unwrap();
        let report = scratch.report("");
        assert!(report.gaps(cause)[0]["detail"].as_str().unwrap().contains("/loop"), "{report:?}");
    }
}

#[test]
fn damage_anywhere_gives_an_error_or_a_report_but_no_panic() {
    let scratch = with_recording();
    let (path, mut decoded_after_a_cut) = (scratch.path("ptscope.data/data"), 0);
    let whole = fs::read(&path).unwrap();
    let profile = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        ptscope::Recording::open(&path).ok().map(|recording| recording.profile(NonZeroUsize::MIN))
    };
    for offset in (0..1200).chain((1200..whole.len()).step_by(13)) {
        let mut changed = whole.clone();
        changed[offset] ^= 0xff;
        profile(&changed);
        if let Some(report) = profile(&whole[..offset]).filter(|report| report.totals.instructions != LENGTH) {
            assert!(report.gaps.iter().any(|gap| gap.cause == ptscope::Cause::Corrupt), "cut at {offset}");
            decoded_after_a_cut = decoded_after_a_cut.max(report.totals.instructions);
        }
    }
    assert!((LENGTH / 2..LENGTH).contains(&decoded_after_a_cut));
}

#[test]
fn the_library_walks_a_recording_until_told_to_stop() {
    let scratch = with_recording();
    let mut addresses = Vec::new();
    let gaps = ptscope::Recording::open(scratch.path("ptscope.data")).unwrap().walk(|_, address| {
        addresses.push(address.0);
        if addresses.len() < 3 { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    // `lea` and `mov` are five bytes each.
    assert_eq!((addresses, gaps), (vec![0x401000, 0x401005, 0x40100a], vec![]));
}

#[test]
fn a_second_reader_of_perf_data_accepts_the_file() {
    let scratch = with_recording();
    let file = fs::File::open(scratch.path("ptscope.data/data")).unwrap();
    let PerfFileReader { mut perf_file, mut record_iter } = PerfFileReader::parse_file(file).unwrap();
    assert_eq!(perf_file.arch().unwrap(), Some("x86_64"));
    assert_eq!(perf_file.build_ids().unwrap().len(), 2);
    let mut kinds = Vec::new();
    while let Some(record) = record_iter.next_record(&mut perf_file).unwrap() {
        if let PerfFileRecord::EventRecord { record, .. } = record {
            record.parse().unwrap();
            kinds.push(format!("{:?}", record.record_type));
        }
    }
    kinds.retain(|kind| kind != "AUX");
    assert_eq!(kinds, ["ITRACE_START", "COMM", "MMAP2", "MMAP2", "MMAP2", "EXIT"][..]);
}
