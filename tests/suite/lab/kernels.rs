//! What must hold on every kernel. `scripts/check-kernels` runs these on others than the default.

use std::collections::{BTreeMap, BTreeSet};

use crate::support::{Report, Scratch};

type Edges = BTreeSet<(String, String)>;

/// Which function can be under which in a stack, and which has returned to which, by the lab's own list of branches and
/// the kernel's symbols.
fn true_edges(scratch: &Scratch) -> [Edges; 2] {
    let kallsyms = scratch.read("ptscope.data/kcore_dir/kallsyms");
    let hex = |text: &str| u64::from_str_radix(text, 16).unwrap();
    let mut names = BTreeMap::<u64, Vec<&str>>::new();
    for words in kallsyms.lines().map(|line| line.split_whitespace().collect::<Vec<_>>()) {
        names.entry(hex(words[0])).or_default().push(words[2].trim_start_matches("__pfx_"));
    }
    let named = |address: &str| names.range(..=hex(address)).next_back().map_or(&[][..], |(_, names)| names);
    let is_thunk = |names: &[&str]| names.iter().any(|name| name.contains("_thunk"));
    let (mut pairs, mut returns) = (BTreeSet::new(), BTreeSet::new());
    // Code falls from one symbol into the next.
    pairs.extend(names.values().zip(names.values().skip(1)).map(|(first, second)| (&first[..], &second[..])));
    let branches = scratch.read("branches.txt");
    // For each CPU, the functions that have gone into a thunk. An interrupt can come in between.
    let mut entered = BTreeMap::<&str, Vec<&[&str]>>::new();
    // For each address in a thunk at which one came, the function that had gone there. A second can follow at once.
    let mut interrupted = BTreeMap::<&str, &[&str]>::new();
    // For each function that a jump through a pointer has entered, the frames beneath. The next such jump replaces it.
    let mut beneath = BTreeMap::<&[&str], BTreeSet<&[&str]>>::new();
    for line in branches.lines() {
        let [cpu, kind, source, target] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("{line}") };
        let (from, to, entered) = (named(source), named(target), entered.entry(cpu).or_default());
        match (is_thunk(from), is_thunk(to)) {
            (false, true) if kind == "far" => entered.extend(interrupted.get(target)),
            (false, true) => entered.push(from),
            (true, false) if kind == "interrupt" => {
                interrupted.extend(entered.last().map(|&from| (source, from)));
                pairs.extend(entered.last().map(|&from| (from, to)));
            }
            (true, false) => pairs.extend(entered.iter().rev().take(3).map(|&from| (from, to))),
            _ => {}
        }
        if kind == "indirect_jump" && from != to {
            let callers: Vec<_> = beneath.get(from).into_iter().flatten().copied().chain([from]).collect();
            pairs.extend(callers.iter().map(|&caller| (caller, to)));
            beneath.entry(to).or_default().extend(callers);
        }
        if kind != "return" {
            pairs.insert((from, to));
        } else {
            returns.insert((entered.last().copied().filter(|_| is_thunk(from)).unwrap_or(from), to));
        }
    }
    let each = |(from, to): (&[&str], &[&str])| -> Vec<_> {
        from.iter().flat_map(|from| to.iter().map(|to| (from.to_string(), to.to_string()))).collect()
    };
    [pairs, returns].map(|pairs| pairs.into_iter().flat_map(each).collect())
}

/// A call from before the trace is in no list, but its return is. Frames `at` and `at + 1` are such a call, or a tail
/// call within it.
fn has_returned(frames: &[&str], at: usize, [edges, returns]: &[Edges; 2]) -> bool {
    let (callers, callees) = (&frames[at.saturating_sub(1)..=at], &frames[at + 1..frames.len().min(at + 3)]);
    let is_callee = |from: &String| callees.contains(&&**from) || edges.contains(&(callees[0].into(), from.clone()));
    returns.iter().any(|(from, to)| callers.contains(&&**to) && is_callee(from))
}

#[test]
fn ls_with_the_kernel_equals_the_truth_and_has_no_false_caller() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.lab("--branches=branches.txt", "ptscope record --kernel -- ls /").succeeded();
    let report = scratch.report("");
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    assert_eq!(report.list("warnings"), [] as [serde_json::Value; 0]);
    let (truth, stacks) = (true_edges(&scratch), scratch.stacks(""));
    let mut checked = BTreeSet::new();
    for stack in stacks.keys() {
        assert!(!stack.contains("__pfx_") && !stack.contains("__x86_indirect"), "{stack}");
        let frames: Vec<Option<&str>> = stack.split(';').map(|frame| frame.strip_suffix("_[k]")).collect();
        let known: Vec<&str> = frames.iter().flatten().copied().collect();
        for pair in frames.array_windows().filter_map(|[caller, callee]| caller.zip(*callee)) {
            let at = || known.array_windows().position(|&[caller, callee]| (caller, callee) == pair).unwrap();
            let is_true = !checked.insert(pair)
                || truth[0].contains(&(pair.0.to_owned(), pair.1.to_owned()))
                || (stack.contains("[uncertain]") && has_returned(&known, at(), &truth));
            assert!(is_true, "{pair:?} in {stack}");
        }
    }
    assert!(checked.len() > 1000);
    assert!(stacks.keys().any(|stack| stack.starts_with("ls;ls+0x") && stack.contains(";iterate_dir_[k];")));
}

#[test]
fn a_seccomp_filter_is_decoded_and_named_in_a_recording_and_live() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let has_filter = |report: &Report| {
        report.list("functions").iter().any(|function| function["name"].as_str().unwrap().starts_with("classic_bpf_"))
    };
    scratch.build("seccomp", "seccomp.c", "");
    // The filter is there before tracing starts, or comes while it goes on.
    for script in [
        "./seccomp ptscope record --kernel --no-probe -- ls",
        "ptscope record --kernel --no-probe -- ./seccomp sleep 3",
    ] {
        scratch.lab("", script).succeeded();
        let report = scratch.report("");
        assert!(report.exact_instructions() == scratch.truth("instructions") && has_filter(&report), "{script}");
    }
    let script = "./seccomp ptscope live --json --kernel --no-probe -- true";
    let intervals = scratch.lab("", script).succeeded().json_lines();
    assert_eq!(intervals.iter().map(Report::exact_instructions).sum::<u64>(), scratch.truth("instructions"));
    assert!(intervals.iter().any(has_filter));
}

#[test]
fn a_filter_finds_its_function_beneath_a_containers_root() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "mkdir /tmp/root; mount -t tmpfs none /tmp/root; mkdir /tmp/root/app; cp handler /tmp/root/app/svc
        unshare -mpf chroot /tmp/root /app/svc 5 0 slow &
        until pid=$(pidof svc); do sleep 0.1; done; ptscope record --filter handle -p $pid";
    scratch.build("handler", "handler.c", "-static").lab("", script).succeeded();
    assert_eq!(scratch.report("").of("handle", "calls"), 20);
}

#[test]
fn a_file_in_an_overlay_is_found_after_it_is_copied_up_and_a_filter_on_it_works_or_says_so() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let mount = "mkdir /tmp/o; mount -t tmpfs none /tmp/o; mkdir /tmp/o/low /tmp/o/top /tmp/o/root
        mount -t tmpfs none /tmp/o/top; mkdir /tmp/o/top/up /tmp/o/top/work; cp handler /tmp/o/low
        mount -t overlay -o lowerdir=/tmp/o/low,upperdir=/tmp/o/top/up,workdir=/tmp/o/top/work none /tmp/o/root";
    // System call 230 is clock_nanosleep.
    let script = format!(
        "{mount}
        ptscope record -o filtered --filter handle -- /tmp/o/root/handler 0 0 slow
        /tmp/o/root/handler 5 0 slow & until grep -q '^230 ' /proc/$!/syscall; do sleep 0.1; done
        chmod g+w /tmp/o/root/handler; ptscope record -p $!"
    );
    scratch.build("handler", "handler.c", "-static").lab("", &script).succeeded().said("overlayfs");
    let report = scratch.report("");
    assert!(report.exact_instructions() > 0 && report.of("handle", "calls") == 20);
    let filtered = scratch.report("-i filtered");
    let is_said = filtered.gaps("untraced").iter().any(|gap| gap["detail"].to_string().contains("could not match"));
    assert_eq!(filtered.of("handle", "calls"), if is_said { 0 } else { 20 });
}

#[test]
fn a_uprobe_is_decoded_through() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = r#"offset=$(objdump -dF rounds | sed -n 's/.*<leaf> (File Offset: \(.*\)):/\1/p')
        cp rounds /tmp; cd /sys/kernel/tracing; echo "p:leaf /tmp/rounds:$offset" >uprobe_events
        echo 1 >events/uprobes/enable; cd - >/dev/null; ptscope record --no-probe -- /tmp/rounds 1"#;
    // A thread that migrates both before and after its step leaves no ring with the probed address, and that is a gap.
    scratch.build("rounds", "rounds.c", "").lab("--cpus=1", script).succeeded();
    let report = scratch.report("");
    assert_eq!((report.of("leaf", "calls"), report.exact_instructions()), (20_000, scratch.truth("instructions")));
}

#[test]
fn a_probed_call_still_counts_and_a_return_probe_invents_nothing() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = r#"cp handler /tmp; events=/sys/kernel/tracing/uprobe_events; on=/sys/kernel/tracing/events/uprobes/enable
        call=$(objdump -d handler | sed -n 's/^ *\(.*\):.*call .*<leaf>/0x\1/p'); leaf=0x$(nm handler | sed -n 's/ T leaf//p')
        ptscope record -o plain -- /tmp/handler 0 0 slow
        echo "p:a /tmp/handler:$call" >$events; echo 1 >$on; ptscope record -o call -- /tmp/handler 0 0 slow; echo 0 >$on
        echo "r:b /tmp/handler:$leaf" >$events; echo 1 >$on; ptscope record -o return -- /tmp/handler 0 0 slow"#;
    scratch.build("handler", "handler.c", "").lab("", script).succeeded();
    let [plain, call, returns] = ["plain", "call", "return"].map(|name| scratch.report(&format!("-i {name}")));
    assert_eq!((call.of("leaf", "calls"), call.list("gaps").len()), (20, 0));
    assert!(
        scratch
            .stacks("-i call")
            .keys()
            .all(|stack| !stack.contains("leaf") || stack.ends_with(";descend;handle;leaf"))
    );
    returns.only_missing_code(&["return probe"]);
    for name in ["leaf", "handle"] {
        assert!(returns.of(name, "instructions") <= plain.of(name, "instructions") && returns.of(name, "calls") == 20);
    }
}
