//! What must hold for any flow: random programs are run, with gaps, and each view is held to the others.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroUsize;
use std::ops::ControlFlow;

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, RngSeed, TestRng};

use super::input::{Cuts, Input};
use super::text;
use crate::code::Visibility;
use crate::profile::{HIDDEN, Report};
use crate::session::Recording;
use crate::stacks::{Detail, Selection};
use crate::units::Nanos;

const FUNCTIONS: usize = 6;
const JOBS: NonZeroUsize = NonZeroUsize::new(2).unwrap();

/// A scenario, and what its run has shown.
struct RandomRun {
    text: String,
    /// Those of each function that was entered by calls alone.
    callers: BTreeMap<usize, BTreeSet<usize>>,
    end: u64,
}

/// Each function calls any number of later ones, and then returns or jumps to a later one.
fn run_at_random(seed: [u8; 32]) -> RandomRun {
    let mut rng = TestRng::from_seed(RngAlgorithm::ChaCha, &seed);
    let mut text = String::from("= random\ncode app\n");
    for f in 0..FUNCTIONS {
        text += &format!("  f{f}: nop; jcc f{f}[4]; call *; jmp f{f}[1]; jcc f{f}[6]; jmp *; ret\n");
    }
    text += "input\n  found 10 app app\n  100 cpu0 10 start\n";
    let mut callers = BTreeMap::<usize, BTreeSet<usize>>::new();
    let mut jumped_to = BTreeSet::new();
    let (mut stack, mut time) = (vec![0], 100);
    let (has_gaps, has_jumps) = (rng.random_bool(0.7), rng.random_bool(0.5));
    // The trace may start in the middle of the run.
    let (mut hidden, mut has_begun) = (rng.random_range(1..8), false);
    for _ in 0..rng.random_range(10..80) {
        let f = *stack.last().unwrap();
        let callee = (f + 1 < FUNCTIONS).then(|| rng.random_range(f + 1..FUNCTIONS.min(f + 3)));
        time += rng.random_range(1..30);
        let (packets, at) = match callee {
            Some(g) if stack.len() == 1 || rng.random_bool(0.5) => {
                callers.entry(g).or_default().insert(f);
                stack.push(g);
                (format!("tnt:N tsc:{time} tip:f{g}"), format!("f{g}"))
            }
            Some(g) if has_jumps && rng.random_bool(0.3) => {
                jumped_to.insert(g);
                *stack.last_mut().unwrap() = g;
                (format!("tnt:TN tsc:{time} tip:f{g}"), format!("f{g}"))
            }
            _ => {
                stack.pop();
                let at = format!("f{}[3]", stack.last().unwrap());
                (format!("tnt:TT tsc:{time} tip:{at}"), at)
            }
        };
        let packets = match hidden {
            0 if has_gaps && rng.random_bool(0.08) => {
                hidden = rng.random_range(1..5);
                packets
            }
            0 if rng.random_bool(0.1) => {
                time += rng.random_range(1..50);
                format!("{packets} fup:{at} pgd tsc:{time} pge:{at}")
            }
            0 if rng.random_bool(0.1) => format!("{packets} psb+:{time},{at}"),
            0 => packets,
            1 => {
                hidden = 0;
                let is_first = !std::mem::replace(&mut has_begun, true);
                if is_first { format!("psb+:{time} pge:{at}") } else { format!("ovf tsc:{time} fup:{at}") }
            }
            _ => {
                hidden -= 1;
                continue;
            }
        };
        text += &format!("  cpu0: {packets}\n");
    }
    callers.retain(|callee, _| !jumped_to.contains(callee));
    RandomRun { text, callers, end: time + 1 }
}

fn json(report: &Report) -> serde_json::Value {
    serde_json::to_value(report).unwrap()
}

/// `open` gives a recording that has answered no query yet, and `indexed` is the same part of one that has.
fn agreed_report(open: impl Fn() -> Recording, indexed: &Recording) -> Report {
    let report = open().profile(JOBS);
    assert_eq!(json(&report), json(&indexed.profile(JOBS)), "an index changes nothing");
    assert_eq!(json(&report), json(&open().decode(JOBS, Detail::ALL_CALLS, &mut ()).report()), "nor do single calls");
    let [mut in_stacks, mut counted, mut walked] = [0; 3];
    open().stacks(JOBS, |stack| in_stacks += stack.instructions);
    open().instructions(JOBS, |instruction| counted += instruction.count);
    open().walk(|_, _| {
        walked += 1;
        ControlFlow::Continue(())
    });
    assert_eq!([in_stacks, counted, walked], [report.totals.instructions; 3]);
    report
}

/// The figures that a split in time must share out.
fn figures<'a>(reports: impl IntoIterator<Item = &'a Report>) -> BTreeMap<String, u64> {
    let mut sums = BTreeMap::<String, u64>::new();
    for report in reports {
        *sums.entry("undecided".into()).or_default() += report.totals.undecided_instructions;
        for function in &report.functions {
            *sums.entry(format!("{} instructions", function.name)).or_default() += function.instructions;
            *sums.entry(format!("{} calls", function.name)).or_default() += function.calls.unwrap();
            let untraced = function.elapsed_ns.unwrap() - function.total_ns.unwrap();
            *sums.entry(format!("{} untraced", function.name)).or_default() += untraced.0;
        }
    }
    sums.retain(|_, sum| *sum != 0);
    sums
}

/// Hiding moves work between functions, and leaves each shown one its calls and its total.
fn check_hiding(input: &Input, indexed: &Recording, hidden: usize) {
    let hide = vec![format!("f{hidden}").as_str().into(), format!("f{}", hidden + 1).as_str().into()];
    let selection =
        Selection { visibility: Some(Visibility { hide, only: Vec::new() }.into()), ..Selection::default() };
    let report =
        agreed_report(|| input.recording().selecting(selection.clone()), &indexed.clone().selecting(selection.clone()));
    let whole = indexed.profile(JOBS);
    assert_eq!(report.functions.iter().map(|row| row.instructions).sum::<u64>(), whole.totals.instructions);
    for row in report.functions.iter().filter(|row| row.name != HIDDEN) {
        let plain = whole.functions.iter().find(|plain| plain.name == row.name).unwrap();
        assert_eq!((row.calls, row.total_ns, row.elapsed_ns), (plain.calls, plain.total_ns, plain.elapsed_ns));
    }
}

fn check(run: &RandomRun, cuts: Cuts, under: usize, split: u64) {
    let input = Input::new(&text::parse(&run.text)[0], cuts);
    let indexed = input.recording().of_threads(&[]);
    check_hiding(&input, &indexed, under);
    for under in [None, Some(format!("f{under}"))] {
        let [whole, before, after] = [None, Some(0..split), Some(split..1 << 40)].map(|time| {
            let mut selection = input.selection.clone();
            selection.time = time.map(|time| Nanos(time.start)..Nanos(time.end));
            selection.under = under.as_deref().map(Into::into);
            agreed_report(
                || input.recording().selecting(selection.clone()),
                &indexed.clone().selecting(selection.clone()),
            )
        });
        assert_eq!(figures([&before, &after]), figures([&whole]), "the parts add up under {under:?}");

        let row = |f: usize| whole.functions.iter().find(|function| function.name == format!("f{f}"));
        for (&callee, callers) in run.callers.iter().filter(|(_, callers)| under.is_none() && callers.len() == 1) {
            if let Some((callee, caller)) = row(callee).zip(row(*callers.first().unwrap())) {
                assert!(callee.total_ns <= caller.total_ns || caller.total_is_lower_bound, "{callee:?} {caller:?}");
            }
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 60, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 0, ..Default::default() })]

    #[test]
    fn views_agree_and_parts_add_up(seed: [u8; 32], under in 0..FUNCTIONS, share in 0..100_u64, is_cut in prop::bool::weighted(0.3)) {
        let run = run_at_random(seed);
        let split = 100 + (run.end - 100) * share / 100;
        let is_fine = std::panic::catch_unwind(|| check(&run, if is_cut { Cuts::AtEveryPsb } else { Cuts::AsWritten }, under, split));
        prop_assert!(is_fine.is_ok(), "under f{under}, split at {split}:\n{}", run.text);
    }
}
