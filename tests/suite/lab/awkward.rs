//! Targets whose code is hard to find, and recordings that end badly.

use crate::support::Scratch;

#[test]
fn odd_paths_deleted_files_namespaces_and_32_bits_decode_to_the_truth() {
    let Some(scratch) = Scratch::with_lab() else { return };
    scratch.build("calls", "calls.c", "").build("loader", "loader.c", "").build("vdso32", "vdso32.S", "-m32");
    for (name, padding) in [("one", 1), ("two", 5)] {
        let flags = format!("-shared -fPIC -DNAME={name} -DPADDING={padding} -Wl,--build-id=0x1{padding}55667788");
        scratch.build(&format!("{name}.so"), "plugin.c", &flags);
    }
    for (index, name) in ["odd", "deleted", "memfd", "hidden"].iter().enumerate() {
        scratch.build(name, "server.c", &format!("-Dhandle={name}_handle -Wl,--build-id=0x0{index}11223344"));
    }
    let script = r#"cp odd "$(printf 'a b\377\033')"; ./a?b* 10
        mv deleted /tmp; exec 7</tmp/deleted; rm /tmp/deleted; /proc/self/fd/7 10
        perl -e '$name = "jit"; $fd = syscall(319, $name, 0); system "cat memfd >/proc/$$/fd/$fd"; unlink "memfd"; exec "/proc/self/fd/$fd", 10'
        unshare -mpf sh -c 'mount -t tmpfs none /mnt; mv hidden /mnt; /mnt/hidden 10'
        cp one.so plugin.so; ./loader ./plugin.so one
        until [ -e ptscope.data/buildid/.build-id/11/55667788*/elf ]; do sleep 0.1; done
        mv two.so plugin.so; ./loader ./plugin.so two
        ./vdso32"#;
    std::fs::write(scratch.path("script"), script).unwrap();
    scratch.lab("", "ptscope record -- sh -e script").succeeded();
    let report = scratch.report("");
    assert_eq!(report.exact_instructions(), scratch.truth("instructions"));
    assert_eq!(
        ["odd_handle", "deleted_handle", "memfd_handle", "hidden_handle", "one", "two"]
            .map(|name| report.of(name, "calls")),
        [40, 40, 40, 40, 100, 100]
    );
    assert_eq!(report.of("__kernel_vsyscall", "calls"), 3);
    for command in ["report", "report --by thread", "script", "dump | grep -v '^ '", "export --format folded"] {
        assert!(!scratch.sh(&format!("ptscope {command}")).succeeded().stdout.contains('\x1b'), "{command}");
    }
}

#[test]
#[ignore = "a test of load; scripts/check-kernels runs it"]
fn thousands_of_brief_processes_with_reused_pids_decode_to_the_truth() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let script = "echo 400 >/proc/sys/kernel/pid_max; cp loop /tmp; ptscope record -- sh -c 'for n in $(seq 2000); do /tmp/loop; done'";
    scratch.build("loop", "loop.S", "-DROUNDS=10").lab("", script).succeeded();
    let report = scratch.report("");
    assert_eq!((report.exact_instructions(), report.of("spin", "calls")), (scratch.truth("instructions"), 2000));
    assert_eq!(scratch.stacks("")["loop;_start;spin"], 2000 * 31);
}

#[test]
fn a_killed_recorder_and_a_full_disk_leave_what_came_before() {
    let Some(scratch) = Scratch::with_lab() else { return };
    let killed = "ptscope record -o killed -- ./phases &
        until [ $(stat -c %s killed/data || echo 0) -gt 2000000 ]; do sleep 0.2; done
        kill -9 $!; wait $! || true";
    let full = "mount -t tmpfs -o size=4m none /mnt; ptscope record -o /mnt/full -- ./phases || echo status $? >&2; cp -r /mnt/full .";
    scratch.build("phases", "phases.c", "-static").lab("", killed).succeeded();
    scratch.lab("", full).succeeded().said("No space left on device").said("status 125");
    for recording in ["killed", "full"] {
        let report = scratch.report(&format!("-i {recording}"));
        assert_eq!((report.hottest(), report.gaps("corrupt").len()), ("first_phase", 1), "{recording}");
    }
}
