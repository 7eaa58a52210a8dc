//! Traces that real processors wrote, against the answers of libipt and perf.
//!
//! `PTSCOPE_TRACES` names a folder with one for each case, which holds its files and an `expected.json`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;

use serde_json::Value;

use crate::support::Scratch;
use crate::testing::skip;

/// Each file's flags and what is expected of it.
fn cases() -> Option<Vec<(String, Value)>> {
    let Some(folder) = std::env::var_os("PTSCOPE_TRACES") else {
        skip("PTSCOPE_TRACES does not name a folder of public traces");
        return None;
    };
    let mut cases = Vec::new();
    for case in PathBuf::from(folder).read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let Ok(text) = std::fs::read_to_string(case.join("expected.json")) else { continue };
        for (file, expected) in serde_json::from_str::<Value>(&text).unwrap()["expected"].as_object().unwrap() {
            let flag = if file == "perf.data" { "-i" } else { "--raw" };
            cases.push((format!("{flag} '{}'", case.join(file).display()), expected.clone()));
        }
    }
    assert!(!cases.is_empty());
    Some(cases)
}

/// Those of a case that have packets of their own: the whole, its samples, or each of its buffers.
fn parts(expected: &Value) -> Vec<&Value> {
    let buffers = expected["aux_buffers"].as_array().into_iter().flatten();
    [expected, &expected["aux_samples"]].into_iter().chain(buffers).filter(|part| part["packets"].is_object()).collect()
}

fn sha256(scratch: &Scratch, command: &str) -> String {
    scratch.sh(&format!("{command} | sha256sum")).succeeded().stdout[..64].to_owned()
}

#[test]
fn packets_their_addresses_and_ptwrite_values_are_as_expected() {
    let (Some(cases), scratch) = (cases(), Scratch::new()) else { return };
    for (input, expected) in cases {
        let mut counts = BTreeMap::<String, u64>::new();
        for (name, count) in parts(&expected).iter().flat_map(|part| part["packets"].as_object().unwrap()) {
            *counts.entry(name.clone()).or_default() += count.as_u64().unwrap();
        }
        let lines: String = counts.iter().map(|(name, count)| format!("{name} {count}\n")).collect();
        assert_eq!(scratch.sh(&format!("ptscope dump --stats {input}")).succeeded().stdout, lines, "{input}");
        if let [part] = parts(&expected)[..] {
            let addresses = format!("ptscope dump {input} | sed -nE 's/^  [0-9a-f]+  (tip|fup)[a-z.]* +0x//p'");
            assert_eq!(sha256(&scratch, &addresses), part["packet_ips"]["sha256"], "{input}");
        }
        if let Some(hash) = expected["ptwrite"]["perf_sha256"].as_str() {
            assert_eq!(sha256(&scratch, &format!("ptscope script --show ptwrite {input}")), hash);
        }
    }
}

#[test]
fn without_their_code_they_give_gaps_that_say_so() {
    let (Some(cases), scratch) = (cases(), Scratch::new()) else { return };
    for (input, expected) in cases {
        let has_branches = parts(&expected).iter().any(|part| part["packets"]["tip.pgd"].is_u64());
        let report = scratch.report(&input);
        assert_eq!((report.instructions(), !report.gaps("missing-code").is_empty()), (0, has_branches), "{input}");
    }
}

#[test]
fn a_hosts_trace_shows_its_vm_entries_exits_and_control_structures() {
    let (Some(cases), scratch) = (cases(), Scratch::new()) else { return };
    let (input, expected) = cases.iter().find(|(input, _)| input.contains("vmpt-kvm")).unwrap();
    let dump = scratch.sh(&format!("ptscope dump {input} | grep -E 'pip|vmcs'")).succeeded().stdout;
    let [entries, exits, structures] =
        ["VM entry", "VM exit", "vmcs       0x"].map(|words| dump.matches(words).count());
    assert!(entries > 0 && entries.abs_diff(exits) <= 1);
    assert_eq!(structures, expected["packets"]["vmcs"]);
}

/// The AUX records of a perf.data file: where each is, and where its bytes are. Each CPU must have one AUXTRACE record.
fn aux_records(file: &[u8]) -> Vec<(usize, Range<usize>)> {
    const AUX: usize = 11;
    const AUXTRACE: usize = 71;
    let number =
        |at: usize, size: usize| file[at..at + size].iter().rfold(0, |sum, &byte| sum << 8 | usize::from(byte));
    let (mut at, end) = (number(40, 8), number(40, 8) + number(48, 8));
    let (mut records, mut buffers) = (Vec::new(), BTreeMap::new());
    while at < end {
        let (kind, next) = (number(at, 4), at + number(at + 6, 2));
        if kind == AUX {
            records.push((at, number(next - 16, 4), number(at + 8, 8), number(at + 16, 8)));
        } else if kind == AUXTRACE {
            buffers.insert(number(at + 40, 4), next);
        }
        at = next + if kind == AUXTRACE { number(at + 8, 8) } else { 0 };
    }
    let place = |(at, cpu, offset, size)| (at, buffers[&cpu] + offset..buffers[&cpu] + offset + size);
    records.into_iter().map(place).collect()
}

#[test]
fn each_stretch_that_is_cut_out_of_a_real_trace_is_a_gap_and_the_whole_has_none() {
    let (Some(cases), scratch) = (cases(), Scratch::new()) else { return };
    let (input, _) = cases.iter().find(|(input, _)| input.contains("quipper-echo")).unwrap();
    let whole = std::fs::read(input.split('\'').nth(1).unwrap()).unwrap();
    let untraced_nanos = |file: &[u8]| -> u64 {
        std::fs::write(scratch.path("cut.data"), file).unwrap();
        scratch.report("-i cut.data").gaps("untraced").iter().map(|gap| gap["duration_ns"].as_u64().unwrap()).sum()
    };
    assert_eq!(untraced_nanos(&whole), 0);

    // From each switch to `echo`, or the start of tracing if that is later, to the next switch or the end of tracing.
    let timeslices = [111_055, 126_110, 2_422, 162_417, 150_055, 17_031, 151_738, 128_873, 17_752, 149_853];
    let records = aux_records(&whole);
    assert_eq!(records.len(), timeslices.len());
    for ((record, bytes), timeslice) in records.into_iter().zip(timeslices) {
        let mut file = whole.clone();
        if timeslice > 100_000 {
            file[bytes.start + bytes.len() / 4..bytes.end].fill(0);
            assert!((timeslice / 2..timeslice).contains(&untraced_nanos(&file)), "the end of {bytes:?}");
        }
        file[bytes.clone()].fill(0);
        assert!(untraced_nanos(&file).abs_diff(timeslice) < 10_000, "{bytes:?}");
        // That makes it a THROTTLE record, which says nothing about the trace.
        file[record] = 5;
        assert!(untraced_nanos(&file).abs_diff(timeslice) < 20_000, "{bytes:?} and their record");
    }
}
