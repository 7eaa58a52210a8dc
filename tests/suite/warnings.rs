//! Every listing gives the warnings that `report` gives.

use crate::support::Scratch;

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
fn of_code_that_may_have_changed() {
    let scratch = Scratch::new();
    scratch.build("generated", "generated.c", "-static");
    for (how, words) in [("changed", "snapshot of memory"), ("own", "has made its code writable")] {
        scratch.sh(&format!("ptscope record --software -- ./generated {how}")).succeeded();
        assert_listings_warn_as_the_report_does(&scratch, words);
    }
}
