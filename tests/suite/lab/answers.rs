//! Real questions, each answered on the first screen by at most two commands.

use crate::support::Scratch;

/// What `command` prints, which must fit 24 lines.
#[track_caller]
pub fn screen(scratch: &Scratch, command: &str) -> String {
    let text = scratch.sh(command).succeeded().stdout;
    assert!(text.lines().count() <= 24, "{text}");
    text
}

/// Explains `function`, and runs each command that this suggests.
#[track_caller]
pub fn story(scratch: &Scratch, recording: &str, function: &str) -> String {
    let story = screen(scratch, &format!("ptscope explain -i {recording} {function}"));
    let start = |line: &str| line.find("ptscope script ").or(line.find("ptscope report "));
    for suggestion in story.lines().filter_map(|line| Some(&line[start(line)?..])) {
        let lines = scratch.sh(suggestion).succeeded().stdout.lines().count();
        assert!((2..=30).contains(&lines), "{lines} lines from {suggestion}");
    }
    story
}

#[track_caller]
pub fn assert_has(text: &str, words: &[&str]) {
    assert!(text.lines().any(|line| words.iter().all(|word| line.contains(word))), "no line has {words:?}:\n{text}");
}

#[test]
fn a_slow_redis_command_is_the_freeing_of_its_elements() {
    let (Some(_), Some(scratch)) = (Scratch::with(&["redis-cli"]), Scratch::with_lab()) else { return };
    // Debian's server is this program under another name.
    let script = r#"
        ln -s $(command -v redis-check-rdb) /tmp/redis-server
        /tmp/redis-server --port 0 --unixsocket /tmp/socket --save '' >/dev/null & server=$!
        ask() { redis-cli -s /tmp/socket "$@" >/dev/null 2>&1; }
        until ask ping; do sleep 0.1; done
        ask eval 'for i = 1, 20000 do redis.call("sadd", "big", "member" .. i) end' 0
        ptscope record --paused --control fifo:/tmp/control,/tmp/ack -p $server & recorder=$!
        echo enable >/tmp/control; read line </tmp/ack
        for key in a b c d e; do ask set $key value; ask del $key; done
        ask del big
        kill $recorder; wait $recorder"#;
    scratch.lab("", &format!("mkfifo /tmp/control /tmp/ack{script}")).succeeded();
    let story = story(&scratch, "ptscope.data", "processCommand");
    assert_has(&story, &["dictRelease"]);
    assert_has(&story, &[" 20,00", "free"]);
}

#[test]
fn the_hot_function_of_an_optimised_rust_program_is_named() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("inlined", "inlined.rs", "-g").lab("", "ptscope record -- ./inlined").succeeded();
    let report = scratch.report("--inline");
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    let is_prime = report.list("functions").iter().find(|function| function["name"] == "inlined::is_prime").unwrap();
    assert!(is_prime["with_inlined"].as_u64().unwrap() > report.instructions() / 10 * 8, "{is_prime}");
    assert!(report.hottest().starts_with("inlined::is_prime"));
}

#[test]
fn a_wait_is_told_with_its_cause() {
    let Some(scratch) = Scratch::with_lab() else { return };
    for name in ["contended", "handler", "stalled"] {
        scratch.build(name, &format!("{name}.c"), "");
    }
    let script = "ptscope record --kernel -o lock -- ./contended
        ptscope record --kernel -o sleep -- ./handler 0 0 slow
        ptscope record --kernel -o fault -- ./stalled fault
        ptscope record -o naps -- ./stalled naps
        ptscope record -o rival -- taskset 1 ./stalled preempted";
    scratch.lab("", script).succeeded();

    let lock = story(&scratch, "lock", "handle");
    assert_has(&lock, &["blocked", "in futex_wait"]);
    assert_has(&lock, &["woken by compactor", "pthread_mutex_unlock"]);
    assert_has(&lock, &["which ran for", "> compact"]);
    scratch.sh("ptscope export -i lock --format perfetto | grep -q wakes").succeeded();
    assert_has(&story(&scratch, "sleep", "handle"), &["blocked 3", "in do_nanosleep", "woken by an interrupt"]);
    // Which steps between these two find room on the screen depends on the interrupts.
    let fault = story(&scratch, "fault", "handle");
    assert_has(&fault, &["asm_exc_page_fault [k]"]);
    assert_has(&fault, &["clear_page"]);
    // Every call takes the long nap.
    let waits = scratch.sh("ptscope explain --json -i naps handle").succeeded().json_lines().remove(0);
    assert!((70e6..140e6).contains(&waits.list("waits")[0]["ns"].as_f64().unwrap()), "{}", waits.0);
    let rival = story(&scratch, "rival", "handle");
    assert_has(&rival, &["preempted", "by rival"]);
    assert_has(&rival, &["which ran for", "hog"]);
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn a_crash_is_told_with_its_thread_and_its_instruction() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("smash", "smash.c", "-g -fno-stack-protector").build("crashes", "crashes.c", "");
    let script = "ptscope record --snapshot -o smash.data -- ./smash || test $? = 139
        for how in null call divide trap abort killed overflow handling; do ptscope record -o $how -- ./crashes $how || true; done
        ptscope record --kernel -o child -- sh -c './crashes call; true'";
    scratch.lab("", script).succeeded().said("CRASH: SIGSEGV in smash").said("at the return from parse_header");

    let report = scratch.report("-i smash.data");
    let crash = &report.0["crash"];
    assert!(crash["tid"] == crash["pid"] && crash["address"] == "0x4141414141414141", "{crash}");
    // Its return leads nowhere, and is the last instruction.
    let last = scratch
        .sh(&format!("ptscope script -i smash.data --show insns --last 1 --tid {}", crash["tid"]))
        .succeeded()
        .stdout;
    assert_has(&last, &["parse_header", "ret"]);
    let seconds: f64 = last.split_whitespace().find_map(|word| word.strip_suffix(':')?.parse().ok()).unwrap();
    assert!((seconds * 1e9 - crash["time_ns"].as_f64().unwrap()).abs() < 50e6, "{last} {crash}");
    assert_eq!(crash["stack"].as_array().unwrap()[..3], ["parse_header", "handle", "main"]);
    assert!(
        crash["last_calls"].as_array().unwrap().contains(&"copy_field".into())
            && report.gaps("missing-code").is_empty()
    );

    for (recording, signal, function, instruction) in [
        ("null", "SIGSEGV", "balance_of", "mov"),
        ("call", "SIGSEGV", "dispatch", "call"),
        ("child", "SIGSEGV", "dispatch", "call"),
        ("divide", "SIGFPE", "divide", "idiv"),
        ("trap", "SIGILL", "refuse", "ud2"),
    ] {
        let text = scratch.sh(&format!("ptscope report -i {recording}")).succeeded().stdout;
        assert!(text.starts_with(&format!("CRASH: {signal} in crashes")), "{text}");
        assert_has(&text, &[&format!("instruction: {instruction}"), &format!("({function}+")]);
        let crash = &scratch.report(&format!("-i {recording}")).0["crash"];
        assert!(crash["tid"] != crash["pid"] && crash["stack"][1] == "work", "{crash}");
    }
    assert!(scratch.report("-i abort").0["crash"]["stack"].as_array().unwrap().contains(&"give_up".into()));
    assert_eq!(scratch.report("-i overflow").gaps("uncounted-loop").len(), 1);
    assert_ne!(scratch.report("-i handling").0["crash"]["kind"], "raised");
    let killed = &scratch.report("-i killed").0["crash"];
    assert!(killed["signal"] == "SIGSEGV" && killed["function"].is_null(), "{killed}");
}

#[test]
fn the_crash_of_an_attached_process_is_told_as_far_as_its_trace_shows_it() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "for how in call abort null none; do
        AWAIT=/tmp/$how ./crashes $how & target=$!; mkfifo /tmp/said.$how
        ptscope record --snapshot --no-probe -o $how -p $target 2>/tmp/said.$how & exec 3</tmp/said.$how; read line <&3
        touch /tmp/$how; cat <&3 >&2; wait; done";
    scratch.build("crashes", "crashes.c", "").lab("", script).succeeded().said("CRASH: SIGSEGV in crashes");
    let crash = |recording: &str| scratch.report(&format!("-i {recording}")).0["crash"].take();
    let (call, abort, null) = (crash("call"), crash("abort"), crash("null"));
    assert!(call["signal"] == "SIGSEGV" && call["function"] == "dispatch", "{call}");
    assert!(abort["signal"] == "SIGABRT" && abort["stack"].as_array().unwrap().contains(&"give_up".into()), "{abort}");
    assert!(null["signal"].is_null() && null["function"] == "balance_of", "{null}");
    assert!(crash("none").is_null());
}

#[test]
fn a_regression_is_found_and_fails_the_gate() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("before", "covered.c", "").build("after", "covered.c", "-DROUNDS=122");
    let script = "for pair in old:before again:before new:after; do
        ptscope record --no-aslr -o ${pair%:*} -- ./${pair#*:}; done";
    scratch.lab_with_aslr("", script).succeeded();
    assert_has(&screen(&scratch, "ptscope diff --fail-above 0% old again"), &["no function has changed"]);

    let failed = scratch.sh("ptscope diff --fail-above 2% old new").exited(3).said("past 2%").stdout;
    assert!(failed.lines().nth(5).unwrap().contains("checksum"), "{failed}");
    screen(&scratch, "ptscope diff --fail-above 2% new old");
    let changes = scratch.sh("ptscope diff --json --under main old new").succeeded().json_lines().remove(0);
    let first = &changes.list("functions")[0];
    let counted = |recording: &str| scratch.report(&format!("-i {recording}")).of("checksum", "instructions");
    assert!(
        first["old"]["instructions"] == counted("old") && first["new"]["instructions"] == counted("new"),
        "{first}"
    );
    assert!(first["old"]["calls"] == 100 && changes.0["totals"]["old"]["instructions"].is_u64());

    // The cut falls into the last record, after all of the trace.
    let cut =
        "cp -r new cut; truncate -s $(($(ptscope dump -i new | grep -a ^0x | tail -1 | cut -d' ' -f1) + 4)) cut/data";
    assert_has(&screen(&scratch, &format!("{cut}; ptscope diff old cut")), &["new: at least ", "with 1 gap"]);
}

#[test]
fn the_gate_gives_a_verdict_only_where_that_is_proved() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "record() { name=$1; shift; ptscope record --no-probe -o $name \"$@\" || true; }
        record old -- ./tiny-gap 1000; record cut --max-size 200kB -- ./tiny-gap 5000; record crashed -- ./tiny-gap
        record failed -- sh -c './tiny-gap 900; exit 1'; record part --under work -- ./tiny-gap 1000
        record same -e noretcomp -- ./tiny-gap 1000 gap; record twice -- ./tiny-gap 2000 gap
        record of-job --filter job -- ./tiny-gap 10; record of-work --filter work -- ./tiny-gap 10";
    scratch.build("tiny-gap", "tiny-gap.c", "").lab("", script).succeeded();
    let diff = |arguments: &str| scratch.sh(&format!("ptscope diff --fail-above {arguments}"));
    for (new, reason) in [
        ("cut", "NEW was cut short"),
        ("crashed", "NEW was ended by SIGSEGV"),
        ("failed", "status 0, and NEW with 1"),
        ("part", "only NEW has --under"),
    ] {
        diff(&format!("2% old {new}")).exited(4).said(reason);
        diff(&format!("2% --under job old {new}")).exited(4).said(reason);
    }
    diff("2% of-job of-work").exited(4).said("only NEW has --filter \"work\"");
    diff("2% --under job old same").exited(0);
    diff("2% --under job old twice").exited(3);
    // This limit leaves room for what was decoded and one instruction more, and any gap may hide two.
    let [old, same] =
        ["old", "same"].map(|name| scratch.report(&format!("-i {name} --under job")).instructions() as f64);
    diff(&format!("{:.8}% --under job old same", 100.0 * (same + 1.0 - old).max(0.0) / old))
        .exited(4)
        .said("in NEW may hide");
}
