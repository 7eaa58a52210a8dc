//! Functions that run under another symbol than the source's, or from other memory than their file's.

use crate::support::Scratch;

const FLAGS: &str = "-O3 -g -fno-builtin -ffunction-sections -fuse-ld=gold -Wl,--icf=all";

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn every_flag_finds_a_clone_an_alias_and_an_ifunc_by_the_source_s_name() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope record -- ./names
        for name in cloned lseek strcspn twin_a twin_b; do
            ptscope record -o none --when \"$name > 10s\" -- ./names 2>$name.when
            ptscope record -o $name.data --filter $name -- ./names 2>$name.filter
        done
        ptscope record -o memcpy.data --filter memcpy -- ./names
        for name in strfry clonde; do ptscope record -o none --when $name -- ./names; done";
    let output = scratch.build("names", "names.c", FLAGS).lab("", script).succeeded();
    output.said("libc.so.6, and was never called").said("no such symbol: clonde; did you mean clone or cloned");
    for (name, calls) in [("cloned", 50), ("lseek", 50), ("strcspn", 50), ("twin_a", 100), ("twin_b", 100)] {
        let report = scratch.report(&format!("--latency {name} --callers {name} --annotate {name}"));
        assert_eq!(report.latency()["count"], calls, "{name}");
        assert_eq!(report.list("callers").iter().map(|caller| caller["calls"].as_u64().unwrap()).sum::<u64>(), calls);
        assert_eq!(report.list("annotations")[0]["instructions"][0]["count"], calls, "{name}");
        assert!(
            scratch.sh(&format!("ptscope explain {name}")).succeeded().stdout.contains(&format!(": {calls} calls"))
        );
        assert!(scratch.read(&format!("{name}.when")).contains(&format!("with {calls} calls of")), "{name}");
        assert_eq!(scratch.report(&format!("-i {name}.data --latency {name}")).latency()["count"], calls, "{name}");
    }
    let text = scratch.sh("ptscope report --latency twin_b").stdout;
    for text in [text, scratch.read("twin_b.when"), scratch.read("twin_b.filter")] {
        assert!(text.contains("twin_a is one function with twin_b"), "{text}");
    }
}

#[test]
fn text_that_was_moved_to_anonymous_memory_keeps_its_names() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "./moved & target=$!
        until grep -q 'r-xp 00000000 00:00 0 *$' /proc/$target/maps; do sleep 0.05; done
        ptscope record --no-probe -p $target";
    for flags in ["", "-no-pie"] {
        scratch.build("moved", "remapped-text.c", flags).lab("", script).succeeded();
        let report = scratch.report("");
        assert_eq!(report.of("hot", "calls"), 100, "{flags}");
        assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    }
}
