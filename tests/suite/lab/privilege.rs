//! Each claim of docs/security.md.

use std::collections::BTreeSet;

use crate::support::{Output, PTSCOPE, ROOT, Report, Scratch};

/// Makes a tmpfs the current directory, with a copy of the scratch folder, and `roots`, a folder that only root can
/// enter. ptscope then runs as under the sudo of user 1000. The directory `out` is brought back at the end.
const AS_UNDER_SUDO: &str = r#"shared=$PWD; mkdir /tmp/work; mount -t tmpfs none /tmp/work; cp -r . /tmp/work
    cd /tmp/work; mkdir -m 700 roots; mkdir -m 777 out; trap 'cp -r /tmp/work/out/. $shared' EXIT
    export SUDO_UID=1000 SUDO_GID=1000
    as() { user=$1; shift; setpriv --reuid=$user --regid=$user --clear-groups "$@"; }"#;

/// `calls` without its symbols, whose debug link leads to the file `roots/calls.debug`.
const STRIP_CALLS: &str = "objcopy --only-keep-debug calls calls.debug; strip calls
    objcopy --add-gnu-debuglink=calls.debug calls";
const HIDE_DEBUG_FILE: &str = "mv calls.debug roots; ln -s $PWD/roots/calls.debug .";

fn under_sudo(scratch: &Scratch, script: &str) -> Output {
    std::fs::copy(format!("{ROOT}/tests/programs/census"), scratch.path("census")).unwrap();
    scratch.lab("", &format!("{AS_UNDER_SUDO}\n{script}")).succeeded()
}

/// Holds the output of tests/programs/census to one broker, and the rest to `user` without any privilege.
#[track_caller]
pub fn assert_only_the_broker_is_privileged(text: &str, user: u32) {
    let lines: Vec<&str> = text.lines().filter_map(|line| line.trim().strip_prefix("census ")).collect();
    let ids = format!("{user} {user} {user} {user}");
    let harmless = format!(" Uid: {ids} Gid: {ids} CapPrm: 0000000000000000 NoNewPrivs: 1");
    let (workers, others): (Vec<&str>, Vec<&str>) = lines.iter().partition(|line| line.ends_with(&harmless));
    assert!(workers.len() > 1, "{text}");
    assert!(matches!(others[..], [broker] if broker.starts_with("ptscope-broker Uid: 0 0 0 0")), "{text}");
}

fn has_text(scratch: &Scratch, recording: &str, text: &str) -> bool {
    scratch.sh(&format!("test -d {recording}; grep -rq {text} {recording} && echo found || true")).succeeded().stdout
        == "found\n"
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn live_on_the_whole_system_is_exact_with_only_the_broker_as_root() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "ptscope live -a --kernel --no-probe --json -o out/all -- sh -c './calls; ./census'";
    let output = under_sudo(scratch.build("calls", "calls.c", ""), script);
    assert_only_the_broker_is_privileged(&output.stderr, 1000);
    let report = scratch.report("-i all");
    assert_eq!((report.exact_instructions(), report.of("counted", "calls")), (scratch.truth("instructions"), 49_380));
    let intervals = output.json_lines();
    assert!(intervals.iter().any(|interval| interval.of("entry_SYSCALL_64", "instructions") > 0));
    let causes: BTreeSet<_> =
        intervals.iter().flat_map(|each| each.list("gaps")).map(|gap| gap["cause"].as_str()).collect();
    assert!(causes.is_subset(&[Some("skipped")].into()), "{causes:?}");
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn a_trigger_on_the_kernel_catches_its_call_with_only_the_broker_as_root() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script =
        "ptscope record --kernel -o out/hit --when 'do_nanosleep > 250ms' -- sh -c './census; ./handler 0 3 slow'
        cat /sys/kernel/tracing/kprobe_events; find out/hit ! -uid 1000";
    let output = under_sudo(scratch.build("handler", "handler.c", ""), script).said("kprobes");
    assert_only_the_broker_is_privileged(&output.stdout, 1000);
    assert!(output.stdout.lines().all(|line| line.starts_with("census ")), "{}", output.stdout);
    let slowest = scratch.report("-i hit --latency do_nanosleep").latency()["max_ns"].as_u64().unwrap();
    assert!(slowest >= 299_000_000, "{slowest}");
}

#[test]
fn the_worker_is_closed_to_its_user_and_plain_root_has_no_capabilities_either() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("borrow", "borrow.c", "").build("calls", "calls.c", "-static");
    let script = "echo 0 >/proc/sys/kernel/yama/ptrace_scope; echo 1 >/proc/sys/fs/suid_dumpable
        as 1000 sh -c './borrow; true' >out/control
        ptscope record -o data -- ./borrow >out/borrowed
        ptscope record -o data --software --as-root -- ./calls 99999999 &
        until pgrep -x calls >/dev/null; do sleep 0.1; done; ./census >out/stepped; kill $!; wait $! || true
        unset SUDO_UID SUDO_GID
        ptscope record -o plain -- sh -c './census; grep CapPrm /proc/$$/status >out/command' >out/plain
        grep CapPrm /proc/$$/status >out/shell";
    under_sudo(&scratch, script);
    assert_eq!(scratch.read("control"), "attached\nborrowed a descriptor\nopened its memory\ntried all\n");
    assert_eq!(scratch.read("borrowed"), "tried all\n");
    assert_only_the_broker_is_privileged(&scratch.read("stepped"), 1000);
    assert_only_the_broker_is_privileged(&scratch.read("plain"), 0);
    assert_eq!(scratch.read("command"), scratch.read("shell"));
}

#[test]
fn a_perf_map_is_opened_beneath_its_processs_root_with_its_rights() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("jail-map", "jail-map.c", "-static").build("perf-map", "perf-map.c", "-static");
    let script = r#"record() { name=$1; shift; ptscope record --as-root -o out/$name -- "$@"; }
        echo '10000000 1 secret_name' | tee roots/secret >users; chown 1000 users; chmod 600 users
        mkdir -p jail/tmp; chmod 1777 jail/tmp; cp perf-map jail; echo '10000000 1 jailed_name' >jail/inside
        other='setpriv --reuid=2000 --regid=2000 --clear-groups'
        record chroot ./jail-map $PWD/roots/secret jail
        record dots ./jail-map ../../roots/secret jail
        record rights $other ./perf-map link $PWD/users
        record last ./perf-map last $PWD/roots/secret
        record namespace $other unshare -Ur ./perf-map link $PWD/roots/secret
        record inside ./jail-map /inside jail
        record own $other ./perf-map own
        record exit ./perf-map exit
        record own-namespace $other unshare -Urpf chroot jail /perf-map own"#;
    under_sudo(&scratch, script);
    for recording in ["chroot", "dots", "rights", "last", "namespace"] {
        assert!(!has_text(&scratch, recording, "secret_name"), "{recording}");
        assert!(scratch.path(recording).join("late-code").exists(), "{recording}");
    }
    assert!(has_text(&scratch, "exit", "own_name"));
    for (recording, name) in [("inside", "jailed_name"), ("own", "own_name"), ("own-namespace", "own_name")] {
        assert_eq!(scratch.report(&format!("-i {recording}")).of(name, "calls"), 30, "{recording}");
    }
}

#[test]
fn a_debug_link_and_split_dwarf_are_followed_with_the_processs_rights() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("calls", "calls.c", "-g").sh(STRIP_CALLS).succeeded();
    scratch.build("split", "handler.c", "-g -gsplit-dwarf -fdebug-prefix-map=$PWD=/nowhere -Dnoipa=used");
    let script = format!(
        r#"{HIDE_DEBUG_FILE}; mkdir roots/split; mv *.dwo roots/split; ln -s $PWD/roots/split/*.dwo .
        for who in user root; do
            [ $who = user ] || flags=--as-root
            ptscope record $flags -o data --filter countd -- ./calls 2>out/filter-$who || true
            ptscope record $flags -o data -a --filter countd@$PWD/calls -- true 2>out/machine-$who || true
            ptscope record $flags -o out/under-$who --under countd -- ./calls 2>out/under-$who.log
            ptscope record $flags -o out/plain-$who -- sh -c './calls 100000000000 & sleep 1; kill $!'
            ptscope live $flags --json --inline -- ./split 1 0 slow >out/inlined-$who
        done"#
    );
    under_sudo(&scratch, &script);
    for (who, may_read) in [("user", false), ("root", true)] {
        assert_eq!(scratch.read(&format!("filter-{who}")).contains("did you mean counted"), may_read, "{who}");
        assert!(scratch.read(&format!("machine-{who}")).contains("no such symbol: countd ("), "{who}");
        assert_eq!(has_text(&scratch, &format!("plain-{who}"), "counted"), may_read, "{who}");
        let inlined = Report::lines(&scratch.read(&format!("inlined-{who}")));
        assert_eq!(inlined.iter().any(|interval| interval.of("leaf", "instructions") > 0), may_read, "{who}");
    }
    assert!(!scratch.read("under-user.log").contains("counted") && !has_text(&scratch, "under-user", "counted"));
}

#[test]
fn code_on_a_fuse_mount_that_only_its_user_can_read_has_names() {
    let Some(scratch) = Scratch::with_lab().and(Scratch::with(&["bindfs"])) else { return };
    scratch.build("handler", "handler.c", "").build("nameless", "handler.c", "-Wl,--build-id=none");
    let script = "modprobe fuse; chmod 666 /dev/fuse; mkdir bin; install -m 4755 $(command -v fusermount3) bin
        printf 'user%s:x:%s:%s::/:/bin/sh\\n' 0 0 0 1000 1000 1000 2000 2000 2000 >passwd; mount --bind passwd /etc/passwd
        for owner in 1000 2000; do
            install -d -o $owner mount$owner source$owner; install handler nameless source$owner
            run=\"setpriv --reuid=$owner --regid=$owner --clear-groups\"
            mount --bind bin/fusermount3 $(command -v fusermount3)
            $run bindfs --no-allow-other source$owner mount$owner
            ! cat mount$owner/handler 2>/dev/null >&2
            for program in handler nameless; do
                ptscope record --as-root -o out/$program$owner -- $run sh -c \"mount$owner/$program 1 0 slow\"
            done
        done
        $run mount2000/handler 3 0 slow & until pid=$(pidof handler); do sleep 0.1; done
        ptscope record --filter handle -o out/filtered -p $pid";
    under_sudo(&scratch, script);
    for recording in ["handler1000", "nameless1000", "handler2000", "nameless2000", "filtered"] {
        let report = scratch.report(&format!("-i {recording}"));
        assert_eq!((report.of("handle", "calls"), report.gaps("missing-code").len()), (20, 0), "{recording}");
    }
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn whichever_half_is_killed_the_probes_go_and_the_recording_opens() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("handler", "handler.c", "").build("phases", "phases.c", "");
    let script = r#"probes() { grep -c ptscope /sys/kernel/tracing/uprobe_events || true; }
        end() {
            if [ $half = broker ]; then kill -KILL $(pgrep -P $worker -x ptscope-broker); else kill -KILL $worker; fi
            wait $worker && echo 0 || echo $?
            [ $half = broker ] || while pgrep ptscope >/dev/null; do sleep 0.1; done
        }
        ./handler 0 0 hang & ./phases >/dev/null &
        for half in broker worker; do
            ptscope record -a -o hit --when 'handle > 9s' 2>out/$half.log & worker=$!
            until grep -qs uprobes out/$half.log; do sleep 0.1; done
            [ $(probes) -gt 0 ]; end; probes

            ptscope record -o out/$half -p $(pidof phases) & worker=$!
            until ptscope report -i out/$half 2>/dev/null | grep -q first_phase; do sleep 0.1; done
            end
        done
        pgrep -c ptscope || true"#;
    let output = under_sudo(&scratch, script).said("broker was killed");
    assert_eq!(output.stdout.split_whitespace().collect::<Vec<_>>(), ["125", "0", "125", "137", "0", "137", "0"]);
    let (whole, cut) = (scratch.report("-i broker"), scratch.report("-i worker"));
    assert_eq!((whole.hottest(), whole.gaps("corrupt").len()), ("first_phase", 0));
    assert_eq!((cut.hottest(), cut.gaps("corrupt").len()), ("first_phase", 1));
}

#[test]
fn commands_that_only_read_run_as_the_user_and_still_open_what_only_root_can() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("calls", "calls.c", "-static -g").sh(STRIP_CALLS).succeeded();
    let script = format!(
        r#"(unset SUDO_UID; ptscope record -o roots/data -- ./calls 200000)
        {HIDE_DEBUG_FILE}
        ptscope report --json -i roots/data >out/whole
        ptscope report --json -i roots/data/data | cmp - out/whole
        ptscope diff roots/data roots/data >/dev/null
        ptscope export -i roots/data --format folded -o exported; ptscope man -o pages
        ptscope kcore save -o kernel >/dev/null; find exported pages kernel ! -uid 1000
        ! ptscope export -i roots/data --format folded -o roots/exported
        mkfifo pipe; ptscope report -i pipe 2>/dev/null & exec 3>pipe; ./census; exec 3>&-; wait

        cp -r roots/data roots/linked; copy=$(grep -rl counted roots/linked); ln -sf $PWD/roots/calls.debug $copy
        ptscope report --json -i roots/linked >out/linked

        unset SUDO_UID; install -d -o 2000 -m 700 home; cp calls home; cd home
        for round in 1 2 3; do ptscope record -- ./calls 100; done; ptscope export --format folded -o exported
        ptscope man -o pages; ls -A; rm -r ptscope.data/buildid; ptscope report --json >../out/at-home"#
    );
    let output = under_sudo(&scratch, &script).said("user 1000, who ran sudo, can write");
    let census =
        "census ptscope Uid: 1000 1000 1000 1000 Gid: 1000 1000 1000 1000 CapPrm: 0000000000000000 NoNewPrivs: 1 ";
    assert_eq!(
        output.stdout.lines().collect::<Vec<_>>(),
        [census, "calls", "exported", "pages", "ptscope.data", "ptscope.data.old"]
    );
    let [whole, linked] = ["whole", "linked"].map(|name| Report::lines(&scratch.read(name)).remove(0));
    assert_eq!((whole.of("counted", "calls"), linked.of("counted", "calls")), (800_000, 0));
    assert_eq!(linked.exact_instructions(), whole.exact_instructions());
    assert!(Report::lines(&scratch.read("at-home"))[0].exact_instructions() > 0);
}

#[test]
fn roots_own_programs_keep_their_code_as_daemons_when_brief_and_behind_hidepid() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("loop", "loop.S", "-DROUNDS=100").build("perf-map", "perf-map.c", "-static");
    scratch.build("handler", "handler.c", "");
    // While the worker is stopped, a program has exited by the time that its mappings are looked at.
    let script = r#"mv loop perf-map handler roots
        ptscope record --as-root -o out/brief -- sh -c 'kill -STOP $PPID; roots/loop; kill -CONT $PPID'
        ptscope record --as-root -o out/daemon -- sh -c '( (sleep 0.5; exec roots/perf-map own) & ) | cat'
        ptscope record --as-root --duration 1s -o data -- sleep 100; ! pgrep -x sleep
        mount -o remount,hidepid=2 /proc
        roots/handler 3 0 slow & ptscope record -o out/hidden -p $!"#;
    under_sudo(&scratch, script);
    assert_eq!(scratch.report("-i brief").of("spin", "instructions"), 301);
    assert_eq!(scratch.report("-i daemon").of("own_name", "calls"), 30);
    assert_eq!(scratch.report("-i hidden").of("handle", "calls"), 20);
}

#[test]
fn a_setuid_install_is_refused() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = format!(
        "for mode in 4755 2755; do install -m $mode '{PTSCOPE}' copy; as 1000 ./copy record -- touch ran || echo $?; done
        test ! -e ran"
    );
    assert_eq!(under_sudo(&scratch, &script).said("not safe to install").stdout, "125\n125\n");
}
