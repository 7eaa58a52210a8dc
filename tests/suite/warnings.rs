//! Every listing gives the warnings that `report` gives.

use crate::support::{ROOT, Scratch};

#[track_caller]
fn assert_listings_warn_as_the_report_does(scratch: &Scratch, words: &str) {
    let report = scratch.report("");
    let expected: Vec<&str> = report.list("warnings").iter().map(|warning| warning.as_str().unwrap()).collect();
    assert!(expected.iter().any(|warning| warning.contains(words)), "{expected:?}");
    for show in ["calls", "branches", "insns", "addresses", "ptwrite"] {
        let script =
            format!("ptscope script --show {show} 2>&1 | sed -n 's/^.*\\(#\\|ptscope:\\) warning: //p' | sort");
        assert_eq!(scratch.sh(&script).succeeded().stdout.lines().collect::<Vec<_>>(), expected, "{show}");
    }
}

#[test]
fn of_a_snapshot_that_was_not_compared_with_the_next() {
    let scratch = Scratch::new();
    scratch.sh(&format!("cp -r '{ROOT}/tests/recordings/4f70e99/perf-map/ptscope.data' ptscope.data")).succeeded();
    assert_listings_warn_as_the_report_does(&scratch, "snapshot of memory");
}
