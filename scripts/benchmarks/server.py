"""`record` on 256 simulated CPUs, each of which takes 200 µs to answer a call."""

import re
import subprocess
import sys

from .load import RINGS, prepare
from .recorder import PROGRAMS, RECORD, fed
from .speed import heading, row
from .workloads import CACHE, Argument, output_of

CPUS = 256
SLOW_CALLS = {"RINGS_CALL": "200"}
# Uprobes are defined by writing to tracefs. Plain files take its place, so that none is set on this machine.
WITHOUT_TRACEFS: list[Argument] = ["unshare", "--mount", "sh", "-ec", """
    mount -t tmpfs none /sys/kernel/tracing; cd /sys/kernel/tracing
    mkdir events; touch uprobe_events kprobe_events; echo 9999 >id; cd /; exec "$@"
    """, "sh"]


def take_all(busy: int) -> None:
    environment = prepare([("gzip", CPUS // busy)] * busy + [("gzip", 0)] * (CPUS - busy), 2e9) | SLOW_CALLS
    # The simulated processes do not exist, and to look for the files of all would hold up the start.
    for cpu in range(1, CPUS):
        plan = RINGS / f"cpu{cpu}"
        plan.write_text(plan.read_text().splitlines(keepends=True)[0])
    subprocess.run([*RECORD, "-a", "-o", "/dev/null"], env=environment, check=True, stderr=subprocess.DEVNULL)
    size, seconds, full = fed()
    row(str(busy), f"{size / 1e9:.1f}", f"{size / seconds / 1e9:.2f}", str(full))


def count_events(cpus: int) -> None:
    environment = prepare([("gzip", 1)] + [("gzip", 0)] * (cpus - 1), 2e7) | SLOW_CALLS
    preload = [f"{name}={environment[name]}" for name in ("LD_PRELOAD", "RINGS", *SLOW_CALLS)]
    with subprocess.Popen([CACHE / "handler", "999", "0", "slow"]) as target:
        command = [*RECORD, "-o", CACHE / "no-hit", "--when", "handle > 1s", "-p", str(target.pid)]
        said = subprocess.run([*WITHOUT_TRACEFS, "env", *preload, *command], stderr=subprocess.PIPE, text=True,
                              check=False).stderr
        target.kill()
    probes = re.search(r"armed on handle in \S+, by (\d+ \w+)", said)
    if not probes:
        sys.exit(f"bench: no probes were set; this part needs root:\n{said}")
    row(str(cpus), probes[1], str((RINGS / "opened").read_text().split().count(str(target.pid))))


def server(_runs: int) -> None:
    """`record` at 2 GB/s and `--when` on 256 CPUs that are slow to answer; needs root"""
    heading(f"Busy CPUs of {CPUS}", "GB fed", "GB/s", "Times a ring was full")
    for busy in (CPUS, 32, 8):
        take_all(busy)
    output_of("gcc", "-O2", "-pthread", "-o", "handler", PROGRAMS / "handler.c")
    heading("CPUs", "`--when` sets", "Events of the thread")
    for cpus in (64, 224, CPUS):
        count_events(cpus)
