//! Callers, totals and selections, on programs whose source gives the right answer.

use serde_json::Value;

use crate::support::{Report, Scratch};

/// Records each `NAME PROGRAM ARGUMENTS` in one run of the lab.
fn record(runs: &[&str]) -> Option<Scratch> {
    let scratch = Scratch::with_lab()?;
    let mut script = String::new();
    for (name, command) in runs.iter().filter_map(|run| run.split_once(' ')) {
        let program = command.split(' ').next().unwrap();
        scratch.build(program, &format!("{program}.c"), "-g");
        script += &format!("ptscope record --no-probe -o {name} -- ./{command}\n");
    }
    scratch.lab("", &script).succeeded();
    Some(scratch)
}

fn total(report: &Report, function: &str) -> u64 {
    report.of(function, "total_ns")
}

fn sum(rows: &[Value], field: &str) -> u64 {
    rows.iter().map(|row| row[field].as_u64().unwrap()).sum()
}

#[test]
fn chains_of_tail_calls_and_deep_stacks_keep_their_callers() {
    let runs = ["chain tail-chain", "ops threaded-ops", "2000 deep 2000", "100000 deep 100000"];
    let Some(scratch) = record(&runs) else { return };

    let chain = scratch.report("-i chain");
    assert!(total(&chain, "heavy") > 0);
    assert!((1..=12).all(|link| total(&chain, &format!("t{link}")) >= total(&chain, "heavy")), "{}", chain.0);

    let ops = scratch.report("-i ops");
    assert_eq!(["op_inc", "op_once", "op_heavy"].map(|op| ops.of(op, "calls")), [989, 1, 10]);
    assert_eq!(scratch.report("-i ops --under op_once").exact_instructions(), ops.of("op_once", "instructions"));

    for depth in [2000, 100_000] {
        let deep = scratch.report(&format!("-i {depth} --callers middle"));
        assert!(total(&deep, "leaf") > 0);
        assert!(["outer", "middle", "inner"].iter().all(|caller| total(&deep, caller) >= total(&deep, "leaf")));
        assert_eq!(Vec::from_iter(deep.list("callers").iter().map(|caller| &caller["name"])), ["down"]);
    }
}

#[test]
fn every_view_keeps_to_a_region() {
    let Some(scratch) = record(&["ptscope.data two-callers"]) else { return };
    let report = scratch.report("--under wanted --by line --annotate work");
    // 1,000 rounds of two instructions, and the few around them.
    assert!((2000..2020).contains(&report.exact_instructions()), "{}", report.0);
    assert_eq!(sum(report.list("lines"), "instructions"), report.instructions());
    assert_eq!(report.list("annotations")[0]["total"], report.of("work", "instructions"));

    let lcov = scratch.sh("ptscope export --format lcov --under wanted -o -").succeeded().stdout;
    assert!(["FNDA:1,work", "FNDA:1,wanted", "FNDA:0,other"].iter().all(|line| lcov.contains(line)), "{lcov}");
    let piped = scratch.sh("cat ptscope.data/data | ptscope script -i - --under wanted --show addresses | wc -l");
    assert_eq!(piped.succeeded().stdout.trim(), report.instructions().to_string());

    let (recording, jobs) = (ptscope::Recording::open(scratch.path("ptscope.data")).unwrap(), 2.try_into().unwrap());
    for (function, least) in [("wanted", 2000), ("other", 200_000), ("wanted", 2000)] {
        let mut counted = 0;
        let report = recording.under(function).instructions(jobs, |instruction| counted += instruction.count);
        assert!(counted == report.totals.instructions && (least..least + 20).contains(&counted), "{counted}");
    }
}

#[test]
fn a_gap_and_a_span_of_time_keep_their_callers() {
    let Some(scratch) = record(&["gap tiny-gap 200 gap", "long tiny-gap 1000"]) else { return };
    let whole = scratch.report("-i gap");
    assert!(!whole.gaps("missing-code").is_empty());
    assert!(total(&whole, "job") >= total(&whole, "work") && total(&whole, "work") > 0, "{}", whole.0);
    // The gap lasts until the next packet with an address, and so hides a few of the 200 calls.
    assert!((180..=200).contains(&whole.of("work", "calls")), "{}", whole.0);
    let job = scratch.report("-i gap --under job");
    assert_eq!(job.of("work", "calls"), whole.of("work", "calls"));
    let stacks = scratch.stacks("-i gap");
    let is_undecided = |stack: &str| stack.contains("[uncertain]") && !stack.contains(";job;");
    let uncertain = stacks.iter().filter(|(stack, _)| is_undecided(stack)).map(|(_, count)| count);
    assert_eq!(job.0["totals"]["undecided_instructions"], uncertain.sum::<u64>());
    assert!(stacks.keys().filter(|stack| stack.ends_with(";work")).all(|stack| stack.ends_with(";main;job;loop;work")));

    let job = scratch.report("-i long --under job --latency job");
    let call = &job.latency()["slowest"][0];
    let middle = call["start_ns"].as_u64().unwrap() + call["duration_ns"].as_u64().unwrap() / 2;
    let middle = format!("{}.{:09}", middle / 1_000_000_000, middle % 1_000_000_000);
    let halves = [format!("0,{middle}"), format!("{middle},99999")]
        .map(|time| scratch.report(&format!("-i long --under job --time {time}")).exact_instructions());
    assert!(halves.iter().all(|&half| half > 1_000_000) && job.instructions() > 20_000_000, "{halves:?}");
    assert_eq!(halves[0] + halves[1], job.exact_instructions());
}
