//! `ptscope debug`, with a real gdb.

use std::collections::BTreeSet;

use crate::support::Scratch;

fn with_gdb() -> Option<Scratch> {
    Scratch::with(&["gdb"]).and_then(|_| Scratch::with_lab())
}

/// Runs gdb's `commands`, each on a line of its own. An error ends only its own command.
fn gdb(scratch: &Scratch, launcher: &str, commands: &str) -> String {
    let arguments = commands.lines().flat_map(|command| ["-ex", command.trim()]);
    scratch.sh(&format!("{launcher} -nx -batch {} 2>&1 || true", shlex::try_join(arguments).unwrap())).stdout
}

/// The function of each frame in the backtraces of `output`, the innermost first.
fn functions(output: &str) -> Vec<&str> {
    let frames = output.lines().filter_map(|line| Some(line.strip_prefix('#')?.split_once(' ')?.1.trim_start()));
    let without_address = |frame| if let Some((_, rest)) = str::split_once(frame, " in ") { rest } else { frame };
    frames.map(|frame| without_address(frame).split(" (").next().unwrap()).collect()
}

#[track_caller]
fn assert_has_in_order(output: &str, parts: &[&str]) {
    parts
        .iter()
        .fold(output, |rest, part| rest.split_once(part).unwrap_or_else(|| panic!("no {part:?} in {output}")).1);
}

#[test]
fn a_crash_is_followed_back_to_its_cause_after_its_program_is_gone() {
    let Some(scratch) = with_gdb() else { return };
    scratch.build("closed-early", "closed-early.c", "-O0 -g");
    scratch.lab_with_aslr("", "ptscope record --snapshot -- ./closed-early").exited(139);
    scratch.sh("rm closed-early").succeeded();
    let debug = |commands| gdb(&scratch, "ptscope debug --", commands);

    let output = debug("info program \n bt \n break close_idle \n reverse-continue \n bt");
    assert_eq!(functions(&output), ["deliver", "main", "close_idle", "on_timer", "main"], "{output}");
    assert!(output.contains("It stopped with signal SIGSEGV"), "{output}");

    // The callback is cleared in event 699, and is next needed in event 702.
    let output = debug("break on_timer \n ignore 1 9999 \n reverse-continue \n info breakpoints \n continue");
    assert_has_in_order(&output, &["No more reverse-execution history", "hit 703 times", "received signal SIGSEGV"]);

    let output =
        debug("break *$pc \n continue \n stepi \n reverse-stepi \n delete \n hbreak on_timer \n reverse-continue");
    assert_has_in_order(&output, &["signal SIGSEGV", "signal SIGSEGV", "Breakpoint 2, on_timer"]);

    let output = debug(
        "print sink \n print connections \n print connection \n print $rax \n set var sink = 1 \n call on_data()
        watch sink \n reverse-continue",
    );
    let [unread, unchanged] = ["Cannot access memory", "a recording cannot be changed"];
    let refusals = [unread, unread, unread, "$1 = <unavailable>", unchanged, unchanged, "no reads or writes of memory"];
    assert_has_in_order(&output, &refusals);
}

/// Where each of `commands` leaves gdb, from the first call of `own_sort` on.
fn lines_visited(scratch: &Scratch, launcher: &str, start: &str, commands: &[&str]) -> Vec<String> {
    let each = commands.iter().map(|command| format!("{command}\ninfo line *$pc\n")).collect::<String>();
    let script = format!("break own_sort\n{start}\ndelete\n{each}");
    let output = gdb(scratch, launcher, &script);
    let lines = output.lines().filter_map(|line| line.strip_prefix("Line ")?.split_once(" of "));
    lines.filter(|(_, file)| file.contains("sorting-threads")).map(|(line, _)| line.to_owned()).collect()
}

fn assert_steps_are_those_of_the_live_process(scratch: &Scratch) {
    let mut commands = ["next"; 49].to_vec();
    commands.extend(["tbreak own_compare", "continue", "step", "step", "next", "next", "finish", "next", "next"]);
    commands.extend(["tbreak own_catch", "continue", "next", "step", "next", "finish", "next", "step", "next", "step"]);
    commands.extend(["step", "step", "finish", "next"]);
    let live = lines_visited(scratch, "gdb ./threads", "handle SIGUSR1 noprint\nrun", &commands);
    let replayed = lines_visited(scratch, "ptscope debug --", "monitor start\ncontinue", &commands);
    // Two commands leave gdb in `qsort`, whose lines are left out.
    assert!(live.len() + 2 == commands.len() && live.iter().collect::<BTreeSet<_>>().len() > 12, "{live:?}");
    assert_eq!(replayed, live);

    let there_and_back = [["next"; 30], ["reverse-next"; 30]].concat();
    let mut lines = lines_visited(scratch, "ptscope debug --", "monitor start\ncontinue", &there_and_back);
    assert_eq!(lines[..30], live[..30]);
    lines[30..59].reverse();
    assert_eq!(lines[30..59], live[..29]);
}

/// The libraries' functions have several names, and those that end in a jump leave no frame.
fn own_functions<'a>(names: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    names
        .filter(|name| name.starts_with("own_") || *name == "main")
        .map(|name| name.split('.').next().unwrap())
        .collect()
}

fn assert_backtraces_are_our_stacks(scratch: &Scratch) {
    const POSITIONS: usize = 60;
    let calls = scratch.sh("ptscope script --show calls --under own_work").succeeded().stdout;
    let time_of = |line: &'_ str| Some(line.split_once(": ")?.0.rsplit(' ').next()?.to_owned());
    let times = Vec::from_iter(calls.lines().filter(|line| line.contains("own_")).filter_map(time_of));
    let visit = |(index, time)| {
        format!("monitor time {time}\nstepi {}\nmonitor time\necho <\nbt\necho >\n", 1 + index * 7 % 40)
    };
    let script: String = times.iter().step_by(times.len() / POSITIONS).take(POSITIONS).enumerate().map(visit).collect();
    let output = gdb(scratch, "ptscope debug --", &format!("set backtrace past-main\n{script}"));

    let (mut tids, mut seen) = (BTreeSet::new(), BTreeSet::new());
    let visits = Vec::from_iter(output.split("<#").collect::<Vec<_>>().windows(2).map(|pair| [pair[0], pair[1]]));
    assert_eq!(visits.len(), POSITIONS, "{output}");
    for [before, after] in visits {
        let (start, rest) = before.rsplit_once(", in thread ").unwrap();
        let (time, tid) = (start.rsplit(' ').next().unwrap(), rest.split(' ').next().unwrap());
        let backtrace = format!("#{}", after.split_once("\n>").unwrap().0);
        let frames = functions(&backtrace);
        assert!(frames.last().is_some_and(|last| *last == "_start" || last.contains("clone")), "{backtrace}");

        let end = time.parse::<f64>().unwrap() + 2e-9;
        let stacks = scratch.stacks(&format!("--tid {tid} --time {time},{end:.9}"));
        let own = own_functions(frames.iter().copied());
        assert!(stacks.keys().any(|stack| own_functions(stack.rsplit(';')) == own), "{backtrace}\n{stacks:?}");
        tids.insert(tid);
        seen.extend(own.into_iter().map(String::from));
    }
    assert!(tids.len() == 3 && seen.contains("own_compare"), "{tids:?} {seen:?}");
}

#[test]
fn threads_with_callbacks_exceptions_and_signals_are_stepped_as_when_live() {
    let Some(scratch) = with_gdb() else { return };
    scratch.build("threads", "sorting-threads.cc", "-O0 -g -pthread");
    scratch.lab_with_aslr("--cpus=2", "ptscope record -- ./threads").succeeded();
    assert_steps_are_those_of_the_live_process(&scratch);
    assert_backtraces_are_our_stacks(&scratch);

    let to_another =
        "break own_work \n monitor start \n continue \n continue \n delete \n thread 1 \n thread 2 \n thread 1";
    let step_back = "set $before = $pc \n reverse-stepi \n printf \"thread %d, moved %d\\n\", $_thread, $pc != $before";
    let output = gdb(&scratch, "ptscope debug --", &format!("{to_another} \n {step_back}"));
    assert!(output.contains("thread 1, moved 1") && !output.contains("SIGTRAP"), "{output}");

    for (function, hits, callers) in [
        ("own_handler", 61, &["own_handler", "own_signal", "main"][..]),
        ("__cxa_throw", 61, &["own_dive", "own_dive", "own_dive", "own_dive", "own_catch", "main"]),
    ] {
        let there = format!("break {function} \n ignore 1 9999 \n reverse-continue \n info breakpoints");
        let output = gdb(&scratch, "ptscope debug --", &format!("{there} \n ignore 1 0 \n continue \n bt"));
        assert!(output.contains(&format!("hit {hits} times")), "{output}");
        assert_eq!(own_functions(functions(&output).into_iter()), callers);
    }
}

#[test]
fn a_gap_stops_the_replay_once_and_a_hit_has_its_arguments() {
    let Some(scratch) = with_gdb() else { return };
    scratch.build("handler", "handler.c", "-g").build("tiny-gap", "tiny-gap.c", "-g");
    let script =
        "ptscope record --when 'handle > 250ms' -- ./handler 0 3 slow; ptscope record -o gap -- ./tiny-gap 200 gap";
    scratch.lab("", script).succeeded();
    let [gap, end] = ["has a gap here", "No more reverse-execution history"];
    let stops = |commands: &str| gdb(&scratch, "ptscope debug -i gap --", commands);
    let forward = stops(&format!("monitor start \n continue \n bt{}", "\n continue".repeat(9)));
    assert_has_in_order(&forward, &[gap, "missing-code", "remedy: ", "#0 ", "vanish", "loop", "job", end]);
    let backward = stops(&"reverse-continue \n".repeat(10));
    assert_has_in_order(&backward, &[gap, end]);
    assert_eq!(backward.matches(gap).count(), forward.matches(gap).count());

    let output = gdb(
        &scratch,
        "ptscope debug --",
        "print $rdi \n bt \n stepi \n print $rdi \n monitor slowest handle \n print $rdi",
    );
    assert_has_in_order(
        &output,
        &[
            "at the entry of the hit",
            "$1 = 10\n",
            "#0  handle",
            "descend",
            "$2 = <unavailable>",
            " ms; it begins",
            "$3 = 10\n",
        ],
    );
}
