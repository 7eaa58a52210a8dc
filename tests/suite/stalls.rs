//! Output that nobody reads must cost neither the recording nor the sums.

use crate::support::{Report, Scratch};

/// Makes descriptor 3 a pipe that is full.
const FULL_PIPE: &str = "mkfifo /tmp/$$.pipe; exec 3<>/tmp/$$.pipe; rm /tmp/$$.pipe; head -c 65536 /dev/zero >&3";

/// Runs `live` into a full pipe until its recording has grown by `bytes`, and then sends it one SIGTERM.
fn stall_and_terminate(arguments: &str, bytes: u32) -> String {
    format!(
        "{FULL_PIPE}
        timeout -s KILL 280 ptscope live --interval 5ms -o kept {arguments} & limit=$!
        until [ $(stat -c %s kept/data 2>/dev/null || echo 0) -gt {bytes} ]; do kill -0 $limit; sleep 0.2; done
        kill -TERM $(pgrep -P $limit); wait $limit"
    )
}

#[test]
fn a_recording_goes_on_behind_a_full_pipe_and_one_sigterm_completes_it() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("phases", "phases.c", "-static");
    let script = stall_and_terminate("--json -- ./phases >&3", 5_000_000);
    scratch.lab("", &script).exited(128 + 15).said("nobody is reading the output").said("ptscope: recorded ");
    assert_eq!(scratch.report("-i kept").exact_instructions(), scratch.truth("instructions"));
}

#[test]
fn a_signal_ends_live_even_if_its_messages_go_into_the_same_pipe() {
    let Some(scratch) = Scratch::with(&["pgrep"]) else { return };
    scratch.build("loop", "loop.S", "-DROUNDS=4000000000");
    // The note on single-stepping comes first, and has to get through.
    let script = stall_and_terminate("--software -- ./loop >&3 2>&3", 50_000).replace("65536", "60000");
    scratch.sh(&script).exited(128 + 15);
    let report = scratch.report("-i kept");
    assert_eq!((report.hottest(), report.list("gaps").len()), ("spin", 0));
}

#[test]
fn intervals_that_could_not_be_shown_are_joined_and_still_add_up() {
    let scratch = Scratch::new();
    scratch.build("loop", "loop.S", "-DROUNDS=30000");
    // The reader starts only once the command has ended.
    let script =
        "{ head -c 65536 /dev/zero; ptscope live --json --interval 1ms --software -- sh -c './loop; >ended'; } |
        { timeout 280 sh -c 'until [ -e ended ]; do sleep 0.1; done'; tr -d '\\0'; }";
    let lines = scratch.sh(script).succeeded().json_lines();
    let sum = |count: &dyn Fn(&Report) -> u64| lines.iter().map(count).sum::<u64>();
    assert_eq!((sum(&|line| line.of("spin", "instructions")), sum(&|line| line.of("spin", "calls"))), (90_001, 1));
    assert!(lines.iter().any(|line| line.0["intervals"].as_u64() > Some(10) && line.exact_instructions() > 0));
}
