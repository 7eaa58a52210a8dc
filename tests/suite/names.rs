//! Where names and source lines come from, and how listings show them.

use crate::support::Scratch;

#[test]
fn a_stripped_program_is_named_from_its_debug_file_or_its_mini_debug_info() {
    let Some(scratch) = Scratch::with(&["objcopy", "xz"]) else { return };
    let preparations = [
        ("", "mv calls.debug .debug; objcopy --add-gnu-debuglink=.debug/calls.debug calls"),
        ("-Wl,--build-id=none", "objcopy --add-gnu-debuglink=calls.debug calls"),
        ("", "strip -g calls.debug; xz calls.debug; objcopy --add-section .gnu_debugdata=calls.debug.xz calls"),
    ];
    let split = "mkdir -p .debug; objcopy --only-keep-debug --compress-debug-sections calls calls.debug; strip calls";
    for (flags, link) in preparations {
        scratch.build("calls", "calls.c", &format!("-g -static {flags}"));
        scratch
            .sh(&format!("{split}; {link}; ptscope record --software -- ./calls 25; rm -r calls* .debug"))
            .succeeded();
        assert_eq!(scratch.report("").of("counted", "calls"), 100, "{link}");
    }

    scratch.build("calls", "calls.c", "-g -static -Wl,--build-id=0xabcdef01");
    scratch.sh(&format!("{split}; mv calls.debug later; ptscope record --software -- ./calls 25")).succeeded();
    assert_eq!(scratch.report("").of("counted", "calls"), 0);
    let root =
        "mkdir -p root/usr/lib/debug/.build-id/ab root$PWD; mv later root/usr/lib/debug/.build-id/ab/cdef01.debug";
    scratch.sh(&format!("{root}; mv calls root$PWD; rm -r ptscope.data/buildid/.build-id/ab")).succeeded();
    assert_eq!(scratch.report("--symfs root").of("counted", "calls"), 100);
}

fn with_inlining() -> Scratch {
    let scratch = Scratch::new();
    scratch
        .build("inlined", "inlined.c", "-g -nostdlib -static")
        .sh("ptscope record --software -- ./inlined")
        .succeeded();
    scratch
}

#[test]
fn instructions_are_listed_with_the_lines_and_inlined_frames_that_addr2line_gives() {
    let scratch = with_inlining();
    let listing = scratch.sh("ptscope script --show insns --source").succeeded().stdout;
    let (before, line) = listing.split_once(" pause").unwrap();
    let lines: Vec<&str> = before.lines().rev().take(3).collect();
    let address = lines[0].split_whitespace().nth(4).unwrap();
    let frames = scratch.sh(&format!("addr2line -fie inlined {address} | cut -d' ' -f1")).stdout;
    let [inner, inner_line, outer, outer_line] = frames.lines().collect::<Vec<_>>()[..] else {
        panic!("{frames}{line}")
    };
    assert_eq!(
        [lines[2], lines[1]],
        [format!("# {inner_line} in {inner}"), format!("#   inlined at {outer_line} in {outer}")]
    );

    let report = scratch.report("--by line");
    assert_eq!(
        report.list("lines").iter().map(|line| line["instructions"].as_u64().unwrap()).sum::<u64>(),
        report.instructions()
    );
    let paused = report.list("lines").iter().find(|line| line["function"] == "relax").unwrap();
    assert_eq!(
        (format!("{}:{}", paused["file"].as_str().unwrap(), paused["line"]), &paused["instructions"]),
        (inner_line.into(), &30.into())
    );
}

#[test]
fn an_annotation_has_objdumps_addresses_with_exact_counts_and_taken_rates() {
    let scratch = with_inlining();
    let report = scratch.report("--annotate spin --callers spin --callees _start");
    let instructions = report.list("annotations")[0]["instructions"].as_array().unwrap();
    let objdump = scratch
        .sh("objdump --disassemble=spin --no-show-raw-insn inlined | sed -n 's/^ *\\([0-9a-f]*\\):\\t.*/0x\\1/p'")
        .stdout;
    assert_eq!(
        instructions.iter().map(|insn| insn["address"].as_str().unwrap()).collect::<Vec<_>>(),
        objdump.lines().collect::<Vec<_>>()
    );
    let branch = instructions.iter().find(|insn| insn["taken"].is_u64()).unwrap();
    assert_eq!((&branch["count"], &branch["taken"]), (&30.into(), &27.into()));
    assert!(scratch.sh("ptscope report --annotate spin").succeeded().stdout.contains("30   90.0%"));
    for (list, name) in [("callers", "_start"), ("callees", "spin")] {
        let relative = &report.list(list)[0];
        assert_eq!(
            (&relative["name"], &relative["calls"], &relative["instructions"]),
            (&name.into(), &3.into(), &report.of("spin", "instructions").into())
        );
    }
    scratch.sh("ptscope report --annotate spi").exited(1).said("did you mean spin?");
}

#[test]
fn calls_are_listed_by_depth_with_their_durations() {
    let listing = with_inlining()
        .sh("ptscope script --show calls | cut -d: -f2 | sed 's/ *[0-9.]* µs/ TIME/; s/ *unknown/ TIME/; s/^ \\{16\\}/ none/'")
        .succeeded()
        .stdout;
    assert_eq!(
        listing,
        " none  _start {\n TIME    spin\n TIME    spin\n TIME    spin\n none  } _start  (its end was not seen)\n"
    );
}

#[test]
fn a_raw_trace_takes_its_names_from_an_elf_file_wherever_that_is_loaded() {
    let scratch = Scratch::new();
    scratch.build("loop", "loop.S", "-DROUNDS=5");
    // A PSB+, then TIP.PGE at `spin`, moved up by 0x10000000, and five rounds of its loop.
    // Then it returns out of the trace.
    let spin =
        u64::from_str_radix(scratch.sh("nm loop | sed -n 's/ t spin//p'").stdout.trim(), 16).unwrap() + 0x1000_0000;
    let trace =
        [&[0x02, 0x82].repeat(8)[..], &[0x02, 0x23, 0x71], &spin.to_le_bytes()[..6], &[0b0111_1100, 0x01]].concat();
    std::fs::write(scratch.path("trace"), trace).unwrap();
    assert_eq!(scratch.report("--raw trace --elf loop@0x10400000").of("spin", "instructions"), 16);
    assert_eq!(scratch.report("--raw trace --elf loop").gaps("missing-code").len(), 1);
    scratch.sh("ptscope report --raw loop").exited(1).said("no PSB");
    scratch.sh("ptscope report --raw trace --elf trace").exited(1).said("not an ELF file");
    scratch.sh("ptscope report --raw trace --latency spin").exited(1).said("needs times");
}

fn with_spellings(flags: &str) -> Scratch {
    let scratch = Scratch::new();
    scratch.build("spellings", "spellings.cc", &format!("-nostdlib -static {flags}"));
    scratch.sh("ptscope record --software -- ./spellings").succeeded();
    scratch
}

#[test]
fn cpp_functions_are_found_and_shown_by_short_names_that_stay_distinct() {
    let scratch = with_spellings("");
    for name in ["shape::box::area", "shape::box<int>::area(int)", "shape::tagged", "shape::twice<int>"] {
        assert_eq!(scratch.report(&format!("--latency '{name}'")).latency()["count"], 3, "{name}");
    }
    let report = scratch.report("--latency shape::twice --callers 'shape::tw*'");
    let cells = |list: &str, name: &str, number: &str| -> Vec<String> {
        report.list(list).iter().map(|row| format!("{} {}", row[name].as_str().unwrap(), row[number])).collect()
    };
    let twice = ["long shape::twice<long>(long) 6", "int shape::twice<int>(int) 3"];
    assert_eq!(cells("latency", "function", "count"), twice);
    assert_eq!(cells("callers", "function", "calls"), [twice[1], twice[0]]);
    assert!(scratch.sh("ptscope explain shape::twice").succeeded().stdout.contains("also matches 1 other function"));

    let short = ["shape::box::area", "shape::tagged", "shape::twice(int)", "shape::twice(long)"];
    for command in ["report", "live -i ptscope.data", "export --format folded", "export --format svg"] {
        let [text, full] =
            ["", "--full-names"].map(|flag| scratch.sh(&format!("ptscope {command} {flag}")).succeeded().stdout);
        assert!(short.iter().all(|name| text.contains(name)) && !text.contains("[abi:v2]"), "{command}: {text}");
        assert!(full.contains("shape::tagged[abi:v2](char const*)"), "{command}: {full}");
    }
    assert!(cells("functions", "short_name", "calls").contains(&"shape::twice(long) 6".into()));
}

#[test]
fn a_name_that_finds_nothing_says_why() {
    for flags in ["-g", "-g -gsplit-dwarf"] {
        let scratch = with_spellings(flags);
        for (name, words) in [
            ("shape::never_run", "and was never called"),
            ("only_inlined", "is only inlined"),
            ("shape::box::grow", "is only inlined"),
            ("twice", "no such symbol: twice; did you mean shape::twice?"),
            ("shape::taged", "did you mean shape::tagged?"),
        ] {
            let output = scratch.sh(&format!("ptscope report --latency {name}")).exited(1).said(words);
            assert_eq!(output.stderr.contains("never called"), name.ends_with("never_run"));
        }
    }
    with_spellings("").sh("ptscope explain only_inlined").exited(1).said("may be stripped or inlined");
}

#[test]
fn a_function_that_is_only_jumped_into_says_from_where() {
    let scratch = with_spellings("");
    let report = scratch.report("");
    let whole = report.list("functions").iter().find(|function| function["name"] == "whole").unwrap();
    assert_eq!(
        (&whole["calls"], &whole["instructions"], &whole["entered_from"]),
        (&0.into(), &6.into(), &"shortcut".into())
    );
    assert!(scratch.sh("ptscope report").stdout.contains("jumped into from shortcut"));
}

#[test]
fn a_name_that_demangles_to_100_mb_is_bounded() {
    let scratch = Scratch::new();
    scratch.build("long", "long-name.c", "-O0 -nostdlib -static").sh("ptscope record --software -- ./long").succeeded();
    let report = scratch.report("--latency f");
    assert_eq!(report.latency()["count"], 1);
    assert!(report.list("functions").iter().all(|function| function["name"].as_str().unwrap().len() <= 4000));
}

#[test]
fn split_dwarf_gives_inlined_functions() {
    let Some(scratch) = Scratch::with(&["dwp"]) else { return };
    for (version, pack) in [("5", "true"), ("4", "dwp -e inlined; rm *.dwo")] {
        scratch.build("inlined", "inlined.c", &format!("-gdwarf-{version} -gsplit-dwarf -nostdlib -static"));
        scratch.sh(&format!("{pack}; ptscope record --software -- ./inlined")).succeeded();
        let report = scratch.report("--by line");
        let paused = report.list("lines").iter().find(|line| line["function"] == "relax");
        assert_eq!(paused.unwrap()["instructions"], 30, "{pack}");
    }
}

#[test]
fn debuginfod_names_a_stripped_program_and_is_never_asked_by_root() {
    let Some(scratch) = Scratch::with(&["debuginfod", "debuginfod-find"]) else { return };
    scratch.build("calls", "calls.c", "-g -static");
    let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    // The stand-in for the client only notes who runs it.
    let script = format!(
        "mkdir served bin; cp calls served; strip calls; ptscope record --software -- ./calls 25
        debuginfod -F -p {port} -d db served >server.log 2>&1 & trap \"kill $!\" EXIT
        export DEBUGINFOD_URLS=http://127.0.0.1:{port} DEBUGINFOD_CACHE_PATH=$PWD/cache
        unset http_proxy HTTP_PROXY all_proxy ALL_PROXY
        for try in $(seq 100); do rm -rf cache; debuginfod-find debuginfo ./calls >/dev/null 2>&1 && break; sleep 0.1; done
        ptscope report --json; rm -r cache; ptscope report --json
        printf '#!/bin/sh\\nid -u >>%s/users; exec %s \"$@\"\\n' $PWD $(command -v debuginfod-find) >bin/debuginfod-find
        chmod -R 755 bin; PATH=$PWD/bin:$PATH ptscope report --json --debuginfod"
    );
    let reports = scratch.sh(&script).succeeded().json_lines();
    assert_eq!(reports.iter().map(|report| report.of("counted", "calls")).collect::<Vec<_>>(), [100, 0, 100]);
    let users = scratch.read("users");
    assert!(!users.is_empty() && users.lines().all(|user| user != "0"), "{users}");
    scratch.sh("DEBUGINFOD_URLS= ptscope report --debuginfod").exited(1).said("set DEBUGINFOD_URLS");
}
