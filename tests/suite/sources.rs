//! What is said in the source's terms, held to Callgrind, gcov, addr2line and Go's pprof.

use std::collections::BTreeMap;

use crate::support::{ROOT, Scratch};

const OWN_FUNCTIONS: [&str; 3] = ["collatz", "checksum", "main"];

/// A recording of tests/programs/covered.c.
fn with_covered(programs: &[&str]) -> Option<Scratch> {
    let scratch = Scratch::with(programs)?;
    scratch.build("covered", "covered.c", "-O0 -g -static -DROUNDS=10");
    scratch.sh("ptscope record --software -- ./covered").succeeded();
    Some(scratch)
}

#[test]
fn callgrind_counts_the_same_for_each_line_and_each_call() {
    let Some(scratch) = with_covered(&["valgrind", "callgrind_annotate"]) else { return };
    scratch.sh("ptscope export --format callgrind -o ours; valgrind --tool=callgrind --callgrind-out-file=theirs ./covered").succeeded();
    let annotated = |file: &str| {
        let output =
            scratch.sh(&format!("callgrind_annotate --show=Ir --show-percs=no --threshold=100 {file}")).succeeded();
        let source =
            output.stdout.split("-- Auto-annotated source: ").find(|part| part.starts_with(ROOT)).unwrap().to_owned();
        // Valgrind's processor has other features, so libc runs other code there.
        let is_own =
            |line: &&str| !line.contains("=>") || OWN_FUNCTIONS.iter().any(|name| line.contains(&format!(":{name} (")));
        let lines = source.lines().take_while(|line| !line.contains("return 0")).filter(is_own);
        lines.map(|line| line.split_whitespace().collect::<Vec<_>>().join(" ")).collect::<Vec<_>>()
    };
    let ours = annotated("ours");
    assert_eq!(ours, annotated("theirs"));
    assert!(ours.iter().any(|line| line.ends_with("covered.c:collatz (100x)")), "{ours:?}");
}

#[test]
fn gcov_counts_the_same_for_each_line_and_each_branch() {
    let Some(scratch) = with_covered(&["gcov", "genhtml"]) else { return };
    scratch.build("instrumented", "covered.c", "-O0 --coverage -DROUNDS=10");
    let gcov = scratch
        .sh("./instrumented >/dev/null; gcov --json-format --stdout -b *.gcda")
        .succeeded()
        .json_lines()
        .remove(0);
    let ours = scratch.sh("ptscope export --format lcov | tee trace.info").succeeded().stdout;

    let mut branches = BTreeMap::<u64, Vec<u64>>::new();
    for fields in ours.lines().filter_map(|line| Some(line.strip_prefix("BRDA:")?.split(',').collect::<Vec<_>>())) {
        branches.entry(fields[0].parse().unwrap()).or_default().push(fields[3].parse().unwrap_or(0));
    }
    let file = &gcov.list("files")[0];
    for function in file["functions"].as_array().unwrap() {
        assert!(ours.contains(&format!(
            "FNDA:{},{}\n",
            function["execution_count"],
            function["name"].as_str().unwrap()
        )));
    }
    // gcov puts a function's prologue on the line of its name, and DWARF on that of its brace.
    let starts: Vec<_> = file["functions"].as_array().unwrap().iter().map(|function| &function["start_line"]).collect();
    for line in file["lines"].as_array().unwrap().iter().filter(|line| !starts.contains(&&line["line_number"])) {
        assert!(ours.contains(&format!("\nDA:{},{}\n", line["line_number"], line["count"])), "{line}\n{ours}");
        let mut theirs: Vec<u64> =
            line["branches"].as_array().unwrap().iter().map(|way| way["count"].as_u64().unwrap()).collect();
        let mut ways = branches.remove(&line["line_number"].as_u64().unwrap()).unwrap_or_default();
        theirs.sort();
        ways.sort();
        assert_eq!(ways, theirs, "{line}");
    }
    assert!(branches.is_empty());
    let summary = scratch.sh("genhtml --branch-coverage -o html trace.info").succeeded().stdout;
    assert!(summary.contains("(3 of 4 functions)") && summary.contains("(9 of 12 branches)"), "{summary}");
}

#[test]
fn inlined_functions_have_the_instructions_that_addr2line_gives_them() {
    let Some(scratch) = Scratch::with(&["g++", "addr2line", "go"]) else { return };
    scratch.build("templates", "templates.cc", "-g -static -DPOINTS=100");
    // The C library's start takes more instructions the larger the environment is.
    scratch.sh("env -i \"$(command -v ptscope)\" record --software -- ./templates").succeeded();

    let annotated = scratch.report("--annotate main");
    let instructions = annotated.list("annotations")[0]["instructions"].as_array().unwrap();
    let addresses: Vec<&str> =
        instructions.iter().map(|instruction| instruction["address"].as_str().unwrap()).collect();
    let names = scratch.sh(&format!("addr2line -Cf -e templates {}", addresses.join(" "))).succeeded().stdout;
    let in_distance = instructions.iter().zip(names.lines().step_by(2)).filter(|(_, name)| name.contains("Distance"));
    let expected: u64 = in_distance.map(|(instruction, _)| instruction["count"].as_u64().unwrap()).sum();
    assert!(expected > 10_000 && instructions.iter().any(|instruction| instruction["target"] == "at_found"));

    // The counters of the fast path, and the tree of stacks.
    for flags in ["", "--under main"] {
        let report = scratch.report(&format!("--inline {flags}"));
        let hottest = &report.list("functions")[0];
        assert_eq!(hottest["short_name"], "geometry::Distance::operator()");
        assert!(
            hottest["instructions"] == expected && hottest["calls"].is_null() && hottest["inlined_into"][0] == "main"
        );
        assert_eq!(report.instructions(), scratch.report(flags).instructions());
    }
    let stacks = scratch.stacks("--inline");
    assert_eq!(stacks.values().sum::<u64>(), annotated.instructions());
    let of = |end: &str| stacks.iter().find(|(stack, _)| stack.ends_with(end)).map(|(_, &count)| count);
    assert_eq!(of("}::operator()_[i];geometry::Distance::operator()_[i]"), Some(expected));
    assert!(of(";main;announce_[i];at_found").is_some(), "{stacks:?}");

    let replay = scratch.sh("ptscope live -i ptscope.data --inline --json --interval 50ms").succeeded().json_lines();
    let name = scratch.report("--inline").hottest().to_owned();
    assert_eq!(replay.iter().map(|interval| interval.of(&name, "instructions")).sum::<u64>(), expected);

    let listed =
        scratch.sh("ptscope export --format pprof -o p.gz; go tool pprof -list Distance p.gz").succeeded().stdout;
    assert!(listed.contains(&format!("{expected} (flat, cum)")) && listed.contains("steps += gap % 3;"), "{listed}");
    scratch.sh("ptscope export --format perfetto --inline | grep -q 'Distance.*inlined'").succeeded();
    scratch.sh("ptscope explain --inline main | grep -q 'Distance::operator() .i.'").succeeded();
    scratch.sh("ptscope report | grep -q 'most of main is inlined code; --inline'").succeeded();
}

#[test]
fn a_listing_keeps_to_its_depth_and_duration_and_a_report_to_its_order() {
    let Some(scratch) = with_covered(&[]) else { return };
    let listing = |flags: &str| scratch.sh(&format!("ptscope script --under main {flags}")).succeeded().stdout;
    let shallow = listing("--depth 2");
    assert!(shallow.matches("collatz\n").count() == 100 && !shallow.contains("vfprintf"), "{shallow}");
    assert_eq!(listing("--space kernel") + &listing("--min-duration 1h"), "");

    let slowest = &scratch.report("--latency collatz").latency()["slowest"].clone();
    let long = listing(&format!("--min-duration {}ns", slowest[2]["duration_ns"]));
    assert!(long.matches("collatz\n").count() == 3 && long.lines().next().unwrap().ends_with("main {"), "{long}");

    let report = scratch.report("--sort calls --callers collatz --callers checksum");
    assert!(report.list("functions").is_sorted_by_key(|function| std::cmp::Reverse(function["calls"].as_u64())));
    let callers: Vec<_> =
        report.list("callers").iter().map(|row| format!("{} {}", row["function"], row["name"])).collect();
    assert_eq!(callers, [r#""collatz" "main""#, r#""checksum" "main""#]);
}

#[test]
fn diff_keeps_namesakes_apart_and_lambdas_together() {
    let Some(scratch) = Scratch::with(&["g++"]) else { return };
    let unit = "static volatile int sink; static __attribute__((noipa)) void helper(int n) { while (n--) sink = n; }
        void NAME(int n) { [&] { for (int i = 0; i < 50; i++) sink = i; }(); helper(n); }";
    std::fs::write(scratch.path("unit.cc"), unit).unwrap();
    let script = r#"for side in old:100:900 new:900:100; do
        IFS=:; set -- $side; IFS=' '
        echo "void f(int), g(int); int main() { f($2); g($3); }" >main.cc
        for name in f g; do g++ -O2 -g -c -DNAME=$name unit.cc -o $name.o; done
        g++ -O2 -static main.cc f.o g.o -o app; ptscope record --software -o $1 -- ./app
        sed -i '1i\\' unit.cc; done"#;
    scratch.sh(script).succeeded();
    let changes = scratch.sh("ptscope diff --json --inline --under main old new").succeeded().json_lines().remove(0);
    let changed = changes.list("functions").iter().filter(|function| function["status"] != "same");
    assert_eq!(changed.map(|function| &function["name"]).collect::<Vec<_>>(), ["helper(int)"; 2], "{}", changes.0);
}
