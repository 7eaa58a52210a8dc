//! What `record` does to whatever is at its output path.

use crate::support::Scratch;

fn record(scratch: &Scratch, rounds: u64) -> crate::support::Output {
    scratch.build("loop", "loop.S", &format!("-DROUNDS={rounds}")).sh("ptscope record --software -o out/ -- ./loop")
}

#[test]
fn the_previous_recording_is_kept_as_old() {
    let scratch = Scratch::new();
    (1..=3).for_each(|rounds| _ = record(&scratch, rounds).succeeded());
    scratch.sh("ptscope record --software -o out -- ./absent").exited(127);
    assert_eq!(["-i out", "-i out.old"].map(|input| scratch.report(input).exact_instructions()), [18, 15]);
    assert_eq!(scratch.sh("ls -A; stat -c %a out").stdout, "loop\nout\nout.old\n700\n");
}

#[test]
fn anything_else_is_refused_untouched() {
    let situations = [
        "echo precious >out",
        "mkdir out",
        "mkdir -p out/buildid; echo precious >out/data",
        "ln -s nowhere out",
        "ln -s first out",
        "cp -r first out; echo precious >out.old",
        "cp -r first out; ln -s first out.old",
        "cp -r first out; cp -r first out.old; echo precious >out.old/notes",
    ];
    for situation in situations {
        let scratch = Scratch::new();
        record(&scratch, 1).succeeded();
        let contents = || scratch.sh("find . -mindepth 1 ! -name loop -printf '%p %y %s %T@\\n' | sort").stdout;
        scratch.sh(&format!("mv out first; {situation}")).succeeded();
        let before = contents();
        record(&scratch, 2).exited(125).said("choose another place with -o DIR");
        assert_eq!(contents(), before, "{situation}");
    }
}
