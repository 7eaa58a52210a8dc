//! The decoder's generated code, as the host sees it.

use crate::support::{ROOT, Scratch};

fn recording() -> String {
    format!("'{ROOT}/tests/recordings/4f70e99/family/ptscope.data'")
}

#[test]
fn where_it_is_forbidden_the_report_is_the_same_and_check_says_so() {
    let scratch = Scratch::new();
    scratch.build("forbid", "no-generated-code.c", "-DFORBIDDEN=PROT_EXEC");
    let report = format!("ptscope -v report --json -i {}", recording());
    let (allowed, forbidden) = (scratch.sh(&report).succeeded(), scratch.sh(&format!("./forbid {report}")).succeeded());
    assert_eq!(forbidden.stdout, allowed.stdout);
    assert!(!allowed.stderr.contains("no generated code"));
    forbidden.said("no generated code");

    assert!(scratch.sh("./forbid ptscope check --json").stdout.contains("generated-code"));
    assert!(!scratch.sh("ptscope check --json").stdout.contains("generated-code"));
}

#[test]
fn no_mapping_is_writable_and_executable() {
    let scratch = Scratch::new();
    scratch.build("forbid", "no-generated-code.c", "'-DFORBIDDEN=PROT_WRITE|PROT_EXEC'");
    let output = scratch.sh(&format!("./forbid ptscope -v report -i {}", recording())).succeeded();
    assert!(!output.said("NewCode").stderr.contains("no generated code"));
}
