//! What a real host has that a friendly test lacks: quick switches, retpolines, debuggers, many CPUs and threads.

use crate::support::{AS_NOBODY, PTSCOPE, Report, Scratch};

fn warns(report: &Report, words: &str) -> bool {
    report.list("warnings").iter().any(|warning| warning.as_str().unwrap().contains(words))
}

#[test]
fn threads_that_yield_to_each_other_keep_their_own_calls_with_few_timestamps() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("yielders", "yielders.c", "");
    for (machine, terms) in [("", ""), ("", "-e mtc_period=6"), ("", "-e mtc_period=9"), ("--model=broadwell", "")] {
        let output = scratch.lab(machine, &format!("ptscope record {terms} -- ./yielders")).succeeded().stdout;
        assert_eq!(output.lines().count(), 2);
        for (function, tid) in output.lines().filter_map(|line| line.split_once(' ')) {
            let report = scratch.report(&format!("--tid {tid}"));
            let calls = [report.of(function, "calls"), report.of("only_a", "calls") + report.of("only_b", "calls")];
            assert_eq!(calls[0], calls[1], "{machine} {terms}: a call has gone to the wrong thread");
            // With fewer timestamps than the default, some switches can be past telling.
            let is_default = machine.is_empty() && terms.is_empty();
            let has_gap = !is_default && !report.gaps("unknown-thread").is_empty();
            assert!(calls[0] == 3000 || has_gap && (1000..3000).contains(&calls[0]), "{machine} {terms}: {calls:?}");
            assert_eq!(scratch.report("").of(function, "calls"), 3000);
        }
    }
}

#[test]
fn a_retpoline_into_the_middle_of_a_function_leaves_the_return_stack_right() {
    let Some(scratch) = Scratch::with_lab() else { return };
    for kind in ["thunk", "thunk-inline", "thunk-inline -mfunction-return=thunk-inline"] {
        scratch.build("goto", "retpoline-goto.c", &format!("-mindirect-branch={kind} -fcf-protection=none"));
        for machine in ["--returns=pop", "--returns=empty"] {
            scratch.lab(machine, "ptscope record --no-probe -- ./goto").succeeded();
            let report = scratch.report("");
            assert_eq!(report.exact_instructions(), scratch.truth("instructions"), "{kind} {machine}");
            let calls = ["interpret", "after_inner", "after_outer", "exit"].map(|name| report.of(name, "calls"));
            assert_eq!(calls, [1000, 1000, 1000, 1], "{kind} {machine}");
            let stacks = scratch.stacks("");
            let inner: Vec<&String> = stacks.keys().filter(|stack| stack.ends_with(";after_inner")).collect();
            assert!(matches!(inner[..], [only] if only.ends_with(";main;outer;inner;after_inner")), "{inner:?}");
        }
    }
}

#[test]
fn a_debuggers_breakpoint_is_a_gap_that_names_it() {
    let Some(scratch) = Scratch::with_lab().and(Scratch::with(&["gdb"])) else { return };
    let script = "gdb -q -batch -ex 'break leaf' -ex 'ignore 1 100' -ex run --args ./handler 5 0 slow >/dev/null &
        until pid=$(pidof handler) && grep -q '^230 ' /proc/$pid/syscall; do sleep 0.1; done
        ptscope record --no-probe -p $pid; wait";
    scratch.build("handler", "handler.c", "").lab("", script).succeeded();
    let report = scratch.report("");
    assert_eq!(
        [report.of("handle", "calls"), report.of("leaf", "calls"), report.of("_start", "instructions")],
        [20, 20, 0]
    );
    report.only_missing_code(&["breakpoint"]);
    assert_eq!(report.instructions() + 20, scratch.truth("instructions"));
}

#[test]
#[ignore = "a test of load; scripts/check-kernels runs it"]
fn a_busy_thread_is_interrupted_for_its_own_cpu_alone() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script =
        "./interrupts 3; ptscope record -- ./interrupts 3; ptscope live --json -- ./interrupts 3 2>&1 >/dev/null";
    let output = scratch.build("interrupts", "interrupts.c", "").lab("--cpus=8", script).succeeded().stdout;
    let rates: Vec<u64> = output.lines().map(|line| line.parse().unwrap()).collect();
    assert!(matches!(rates[..], [alone, recorded, live] if recorded.max(live) <= alone + 40), "{rates:?}");
}

#[test]
fn threads_that_would_take_too_many_descriptors_are_traced_by_cpu() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "./crowd 1000 & until [ -e started ]; do sleep 0.1; done
        (ulimit -n 1024; ptscope record -p $! 2>log) & until grep -qs recording log; do kill -0 $!; sleep 0.1; done
        rm started; wait; cat log >&2";
    scratch.build("crowd", "crowd.c", "").lab("", script).succeeded().said("tracing whole CPUs instead");
    assert_eq!(scratch.report("").of("counted", "calls"), 1000);
}

#[test]
fn an_ordinary_users_locked_memory_goes_to_the_trace() {
    let Some(scratch) = Scratch::with_lab() else { return };
    // 516 KiB for each CPU come on top of the limit.
    let script = format!(
        "install '{PTSCOPE}' /tmp; cd /tmp; sysctl -q kernel.perf_event_paranoid=1; ulimit -l 1280
        {AS_NOBODY} ./ptscope -v record -- true"
    );
    scratch.lab("", &script).succeeded().said("1048576 bytes");
}

#[test]
fn a_32_bit_program_whose_data_is_executable_is_not_said_to_be_writable() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.sh("echo '.data; .long 1' | as --32 -o data.o").succeeded();
    scratch.build("old", "vdso32.S", "-m32 data.o").sh("! readelf -l old | grep GNU_STACK").succeeded();
    scratch.lab("", "ptscope record --no-probe -- ./old").succeeded();
    let report = scratch.report("");
    assert!(report.exact_instructions() == scratch.truth("instructions") && !warns(&report, ""), "{report:?}");
}

#[test]
fn each_of_two_thousand_busy_threads_keeps_its_calls() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let output = scratch.build("crowd", "yielding-crowd.c", "").lab("", "ptscope record -- ./crowd 2000").succeeded();
    assert_eq!(scratch.report("").exact_instructions(), scratch.truth("instructions"));
    for (tid, calls) in output.stdout.lines().step_by(125).filter_map(|line| line.split_once(' ')) {
        assert_eq!(scratch.report(&format!("--tid {tid}")).of("step", "calls").to_string(), calls, "{tid}");
    }
}

#[test]
fn threads_that_broadwell_cannot_tell_apart_get_no_calls_of_others() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("crowd", "yielding-crowd.c", "");
    let output = scratch.lab("--model=broadwell", "ptscope record --no-probe -- ./crowd 32").succeeded().stdout;
    let threads = Vec::from_iter(output.lines().filter_map(|line| line.split_once(' ')));
    let calls_of = |calls: &str| calls.parse::<u64>().unwrap();
    for &(tid, calls) in &threads {
        let report = scratch.report(&format!("--tid {tid}"));
        let (found, has_gap) = (report.of("step", "calls"), !report.gaps("unknown-thread").is_empty());
        assert!(found == calls_of(calls) || found < calls_of(calls) && has_gap, "{tid}: {found} of {calls}");
    }
    let report = scratch.report("");
    assert_eq!((threads.len(), report.instructions()), (32, scratch.truth("instructions")));
    assert_eq!(report.of("step", "calls"), threads.iter().map(|(_, calls)| calls_of(calls)).sum::<u64>());
}

#[test]
fn an_idle_cpu_takes_under_two_cross_cpu_calls_a_second() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "taskset -cp 0 $$ >/dev/null; mkfifo /tmp/said
        ptscope record --no-probe -a --kernel -o /dev/null 2>/tmp/said & exec 3</tmp/said; read line <&3; sleep 1
        for pause in 5 0; do grep CAL: /proc/interrupts; sleep $pause; done; kill $!; wait $!";
    let output = scratch.lab("--cpus=8", script).succeeded().stdout;
    let counts = |line: &str| Vec::from_iter(line.split_whitespace().filter_map(|word| word.parse::<u64>().ok()));
    let [before, after] = [0, 1].map(|line| counts(output.lines().nth(line).unwrap()));
    // The scheduler and RCU call a few idle CPUs for their own ends, whatever keeps CPU 0 busy.
    let quiet = (1..8).filter(|&cpu| after[cpu] - before[cpu] < 10);
    assert!(quiet.count() >= 4, "{output}");
}
