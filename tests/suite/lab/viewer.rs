//! `ptscope view`, on recordings from the lab. The tests themselves are in tests/viewer, since they drive Chromium.

use crate::support::{ROOT, Scratch};

fn with_browser() -> Option<Scratch> {
    Scratch::with(&["chromium", "chromedriver"]).and_then(|_| Scratch::with_lab())
}

fn run(scratch: &Scratch, modules: &str) {
    let python = format!("PYTHONPATH='{ROOT}/scripts:{ROOT}/tests/viewer' /usr/bin/python3 -B -X utf8");
    scratch.sh(&format!("{python} -m unittest {modules}")).succeeded();
}

#[test]
fn the_page_leads_to_single_calls_and_only_for_its_user() {
    let Some(scratch) = with_browser() else { return };
    let copy = format!("cp '{ROOT}/tests/programs/told-apart.c' '{ROOT}/tests/programs/case.h' .");
    scratch.sh(&format!("{copy}; gcc -O1 -g -pthread told-apart.c -o told-apart")).succeeded();
    scratch.lab("", "ptscope record -- ./told-apart crash").exited(139);
    scratch.sh("cp -r ptscope.data cut.data; truncate -s 300000 cut.data/data").succeeded();
    run(&scratch, "test_page test_privacy");
}

#[test]
fn the_calls_of_any_window_are_those_of_a_listing() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("lock-chain", "lock-chain.c", "").build("reused-id", "reused-id.c", "");
    scratch.lab("--cpus=2", "ptscope record --kernel -- sh -c './lock-chain; ./reused-id'").succeeded();
    run(&scratch, "test_calls");
}
