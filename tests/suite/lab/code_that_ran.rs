//! The bytes that are decoded are those that ran, whatever a file, its build-id or its symbols suggest.

use crate::support::{Report, Scratch};

/// The reports of all recordings of the lab's last run, which must add up to its truth.
fn exact_reports<const N: usize>(scratch: &Scratch, names: [&str; N]) -> [Report; N] {
    let reports = names.map(|name| scratch.report(&format!("-i {name}.data")));
    assert_eq!(reports.iter().map(Report::exact_instructions).sum::<u64>(), scratch.truth("instructions"));
    assert!(reports.iter().all(|report| report.list("warnings").is_empty()), "{reports:?}");
    reports
}

#[test]
fn twins_labels_split_stacks_and_code_within_other_files_are_exact() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let one_id = "-Wl,--build-id=0x0123456789abcdef0123456789abcdef01234567";
    scratch.build("alpha", "twin.c", &format!("-DNAME=alpha -DNOPS=9 {one_id}"));
    scratch.build("beta", "twin.c", &format!("-DNAME=beta -DNOPS=1 {one_id}"));
    scratch.build("labels", "labels.c", "").build("split", "split-stack.c", "-fsplit-stack");
    scratch.build("embeds", "embeds.c", "").build("inner.so", "embeds.c", "-shared -DLIBRARY");
    scratch.sh(r"head -c 8192 /dev/zero | cat - inner.so >outer; printf '\220\220\303' >raw").succeeded();
    let entry = scratch.sh("nm inner.so | sed -n 's/ T inner$//p'").succeeded().stdout;
    let script = format!(
        "ptscope record --no-probe -o twins.data -- sh -c './alpha; ./beta'
        ptscope record --no-probe -o rest.data -- sh -c './labels; ./split; ./embeds outer 8192 {} raw'
        rm alpha beta outer raw",
        entry.trim()
    );
    scratch.lab("", &script).succeeded();
    let [twins, rest] = exact_reports(&scratch, ["twins", "rest"]);
    let counts = |report: &Report, name| (report.of(name, "calls"), report.of(name, "instructions"));
    assert_eq!(["alpha", "beta"].map(|name| counts(&twins, name)), [(1000, 10_000), (1000, 2000)]);
    assert_eq!(scratch.perf_count("twins.data"), twins.instructions());
    assert_eq!(["counted", "again"].map(|name| counts(&rest, name)), [(50, 600), (0, 0)]);
    assert_eq!([rest.of("large", "calls"), rest.of("inner", "calls")], [30, 100]);
    assert!(rest.of("__morestack", "calls") >= 30);
    let with_stacks = scratch.report("-i rest.data --callers large --latency large");
    assert_eq!(with_stacks.latency()["count"], 30);
    assert_eq!(with_stacks.of("__morestack", "calls"), rest.of("__morestack", "calls"));
}

#[test]
fn what_ran_in_code_that_changed_is_counted_in_its_own_form_or_is_a_gap() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("rewrite", "rewrite.c", "");
    let in_code = |report: &Report| {
        let functions = report.list("functions").iter();
        let own = functions.filter(|function| function["name"] == "ten" || function["object"] == "//anon");
        ["calls", "instructions"]
            .map(|field| own.clone().map(|function| function[field].as_u64().unwrap()).sum::<u64>())
    };
    let script = "mkfifo /tmp/ready; ./rewrite early >/tmp/ready & target=$!; read line </tmp/ready
        ptscope record --no-probe -o early.data -p $target 2>/tmp/ready & exec 3</tmp/ready; read line <&3
        touch /tmp/go; cat <&3; wait; ptscope record --no-probe -o mprotect.data -- ./rewrite mprotect";
    scratch.lab("", script).succeeded();
    let [early, announced] = exact_reports(&scratch, ["early", "mprotect"]);
    assert_eq!([&early, &announced].map(in_code), [[200_000, 400_000], [200_000, 1_200_000]]);
    assert!(announced.of("main", "total_ns") >= announced.of("call_often", "total_ns"));

    scratch.lab("", "for how in mem mremap anon; do ptscope record -o $how.data -- ./rewrite $how; done").succeeded();
    for how in ["anon", "mem", "mremap"] {
        let report = scratch.report(&format!("-i {how}.data"));
        let gaps = report.gaps("code-mismatch");
        assert!(gaps.iter().any(|gap| gap["detail"].to_string().contains("between two readings")), "{how}: {report:?}");
        // Both forms end at offset 9 of their page, and only the first has an instruction at offset 1.
        let count = "awk '{ n[$1]++ } END { for (a in n) if (a ~ /009$/ && n[a] > 999) { b = a; sub(/9$/, 1, b); print n[b] + 0, n[a] - n[b] } }'";
        let forms = scratch.sh(&format!("ptscope script --show addresses -i {how}.data | {count}")).succeeded().stdout;
        assert!(forms.split_whitespace().all(|calls| calls.parse::<u64>().unwrap() <= 100_000), "{how}: {forms}");
        assert!(report.list("warnings").is_empty());
    }
}

#[test]
fn a_patch_is_neither_missed_nor_dated_wrongly() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record -- sh -c 'for how in threads writable int3 zero; do ./patches $how & done; wait'";
    scratch.build("patches", "patches.c", "").lab("", script).succeeded();
    let report = scratch.report("");
    let generated = report.list("functions").iter().find(|function| function["object"] == "//anon").unwrap();
    let has_gap = !report.gaps("code-mismatch").is_empty();
    for (name, right) in [
        ("near_0x10", 0),
        ("near_0xcc", 1000),
        ("after_threads", 3000),
        ("while_writable", 3000),
        (generated["name"].as_str().unwrap(), 14_000),
    ] {
        let found = report.of(name, "instructions");
        // With the wrong bytes, the generated code would have 6,000.
        assert!(found == right || has_gap && found < right && found != 6000, "{name}: {found}");
    }
}

#[test]
fn code_that_is_gone_before_it_is_read_goes_to_nobody_else() {
    let Some(scratch) = Scratch::with_lab() else { return };
    for name in ["in_first", "in_second"] {
        scratch.build(name, "reload.c", &format!("-shared -fPIC -Wl,--build-id=none -DNAME={name}"));
    }
    scratch.build("reload", "reload.c", "").build("brief", "brief-child.c", "");
    let script = "ptscope record -o reload.data -- ./reload in_first in_second /dev/shm/library.so
        ptscope record -o brief.data -- ./brief";
    scratch.lab("", script).succeeded();
    let report = scratch.report("-i reload.data");
    let calls = ["in_first", "in_second"].map(|name| report.of(name, "calls"));
    let has_gap = report.gaps("code-mismatch").iter().any(|gap| gap["detail"].to_string().contains("library.so"));
    assert!(calls == [1, 1] || calls.iter().all(|&calls| calls <= 1) && has_gap, "{calls:?} {:?}", report.list("gaps"));
    assert_eq!(scratch.report("-i brief.data").of("in_child", "calls"), 20);
}

#[test]
fn a_filter_takes_a_cold_part_and_needs_no_main_thread() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "./cold & target=$!; until grep -q zombie /proc/$target/status; do sleep 0.1; done; mkfifo /tmp/ready
        ptscope record --filter handle -p $target 2>/tmp/ready & exec 3</tmp/ready; read line <&3
        touch /tmp/go; cat <&3 >&2; wait $!";
    scratch.build("cold", "cold-part.c", "").lab("", script).succeeded();
    let report = scratch.report("");
    assert!(report.of("handle", "calls") == 20 && report.of("handle.cold", "instructions") > 2000, "{report:?}");
}

#[test]
fn debug_files_are_read_as_distributions_ship_them_and_stay_in_the_recording() {
    let Some(scratch) = Scratch::with_lab().and(Scratch::with(&["dwz"])) else { return };
    let builds = [
        ("plain", "inlined-mix.c", ""),
        ("split", "inlined-mix.c", "-gsplit-dwarf"),
        ("zdebug", "inlined-mix.c", "-gz=zlib-gnu"),
        ("discarded", "discarded.c", "-ffunction-sections -Wl,--gc-sections"),
    ];
    scratch.sh("mkdir app").succeeded();
    for (name, source, flags) in builds {
        scratch.build(&format!("app/{name}"), source, &format!("-g {flags}"));
    }
    let prepare = "cd app; for name in alt sup; do cp plain $name; cp plain $name.2; done
        dwz -m $PWD/alt.common alt alt.2; dwz --dwarf-5 -m sup.common sup sup.2
        objcopy --only-keep-debug alt alt.debug; objcopy --strip-all --add-gnu-debuglink=alt.debug alt";
    scratch.sh(prepare).succeeded();
    // Copies of one build share a build-id, and so a place in a recording.
    let programs = ["plain", "split", "zdebug", "discarded", "alt", "sup"];
    let script =
        format!("for name in {}; do ptscope record --no-probe -o $name.data -- app/$name; done", programs.join(" "));
    scratch.lab("", &script).succeeded();
    scratch.sh("rm -r app").succeeded();
    let lines = |name: &str| {
        let report = scratch.report(&format!("-i {name}.data --inline --under main --by line"));
        assert!(report.hottest() == "mix" && report.list("warnings").is_empty(), "{name}: {report:?}");
        report.list("lines").iter().map(|line| (line["line"].clone(), line["instructions"].clone())).collect::<Vec<_>>()
    };
    let expected = lines("plain");
    programs[1..].iter().for_each(|name| assert_eq!(lines(name), expected, "{name}"));

    let warning = |damage: &str, recording: &str| {
        scratch.sh(&format!("cd {recording}.data/buildid/.build-id; {damage}")).succeeded();
        scratch.report(&format!("-i {recording}.data --inline")).0["warnings"].to_string()
    };
    assert!(warning("rm */*/*.dwo", "split").contains("split-inlined-mix.dwo, which was not found"));
    assert!(
        warning("rm $(grep -l handle */*/debug | xargs grep -L _start)", "sup").contains("sup.common, which was not")
    );
    assert!(warning("truncate -s -100 $(grep -l inlined-mix */*/elf)", "plain").contains("plain is cut short"));
}
