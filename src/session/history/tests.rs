use std::num::NonZeroUsize;

use super::History;
use crate::profile::Report;
use crate::scenarios::stream::{LOOP_INSTRUCTIONS, PROCESS, Stream};
use crate::session::Recording;
use crate::stream::SidebandKind;
use crate::units::{Nanos, Pid, Thread};

const CHILD: Thread = Thread { pid: Pid(20), tid: crate::units::Tid(20) };

/// A history with room for the last few of `run_on`'s rounds.
fn short_history() -> History {
    History::start(&Stream::setup(), 50_000)
}

fn run_on(stream: &mut Stream, history: &History) {
    for _ in 0..20 {
        history.push(&stream.run_loop(10_000).round());
    }
}

fn report(history: &History, until: Option<Nanos>, bytes: usize) -> Report {
    let records = history.before(until, bytes).wait().unwrap();
    Recording::of(Stream::setup(), records).profile(NonZeroUsize::MIN)
}

/// The name of the only thread that ran, and that of its only function.
fn names(report: &Report) -> (&str, &str) {
    assert_eq!((report.threads.len(), report.functions.len()), (1, 1), "{report:?}");
    assert!(report.totals.instructions != 0 && report.totals.instructions.is_multiple_of(LOOP_INSTRUCTIONS));
    (&report.threads[0].comm, &report.functions[0].name)
}

#[test]
fn a_child_keeps_the_name_and_the_code_that_it_inherited_long_ago() {
    let history = short_history();
    let mut stream = Stream::started();
    stream.sideband(SidebandKind::Fork { child: CHILD, parent: PROCESS, existing: false });
    stream.load(PROCESS, "the parent's alone");
    stream.sideband(SidebandKind::Exit(PROCESS)).switch(CHILD);
    run_on(&mut stream, &history);
    assert_eq!(names(&report(&history, None, usize::MAX)), ("looper", "spin"));
}

#[test]
fn a_record_that_came_a_round_late_has_been_applied_in_its_turn() {
    let history = short_history();
    let mut stream = Stream::started();
    let fork = stream.sideband(SidebandKind::Fork { child: CHILD, parent: PROCESS, existing: false }).take_last();
    stream.switch(CHILD).sideband(SidebandKind::Comm { thread: CHILD, name: b"renamed".to_vec(), exec: false });
    stream.load(CHILD, "own");
    history.push(&stream.round());
    history.push(&[fork]);
    run_on(&mut stream, &history);
    assert_eq!(names(&report(&history, None, usize::MAX)), ("renamed", "own"));
}

#[test]
fn code_is_let_go_once_it_has_been_replaced_or_its_process_has_ended() {
    let history = short_history();
    let mut stream = Stream::started();
    stream.sideband(SidebandKind::Fork { child: CHILD, parent: PROCESS, existing: false });
    let codes = [stream.load(CHILD, "ended"), stream.load(PROCESS, "replaced"), stream.load(PROCESS, "mapped")];
    stream.sideband(SidebandKind::Exit(CHILD));
    run_on(&mut stream, &history);
    assert_eq!(names(&report(&history, None, usize::MAX)), ("looper", "mapped"));
    assert_eq!(codes.map(|code| code.strong_count() != 0), [false, false, true]);
}

#[test]
fn a_cut_can_end_before_the_history_does() {
    let history = History::start(&Stream::setup(), usize::MAX);
    let mut stream = Stream::started();
    run_on(&mut stream, &history);
    stream.load(PROCESS, "later");
    run_on(&mut stream, &history);
    // Each round takes 30 ns.
    assert_eq!(names(&report(&history, Some(Nanos(300)), 20_000)), ("looper", "spin"));
    assert_eq!(names(&report(&history, None, 20_000)), ("looper", "later"));
}
