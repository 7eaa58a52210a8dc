"""`record` at silicon's rates: how much it can take, and what waiting for a slow call costs."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .load import RINGS, prepare
from .speed import heading, row
from .workloads import CACHE, LAB, PTSCOPE, ROOT, Argument, output_of

RECORD: list[Argument] = [PTSCOPE, "record", "--no-probe"]
RING_COUNT = 64
PROGRAMS = ROOT / "tests" / "programs"

# Prints ptscope's nanoseconds on a CPU, 4 s and 12 s after it has started.
IN_LAB = """./flood 9999 & target=$!; sleep 1
    "$PTSCOPE" record --no-probe -o /tmp/out "$@" -p $target 2>/dev/null & pid=$!
    for pause in 4 8; do sleep $pause; cat /proc/$pid/task/*/schedstat | awk '{ sum += $1 } END { print sum }'; done
    kill $pid $target"""


def fed() -> tuple[float, float, int]:
    """The bytes, the seconds, and how often a ring was full."""
    size, seconds, full = (RINGS / "fed").read_text().split()
    return float(size), float(seconds), int(full)


def write_zeros(path: str) -> float:
    """The bytes a second that `dd` gets there. This also has a virtual machine's host back the memory of a tmpfs."""
    megabytes, start = 9000, time.monotonic()
    output_of("dd", "if=/dev/zero", f"of={path}", "bs=1M", f"count={megabytes}", "status=none")
    rate = (megabytes << 20) / (time.monotonic() - start)
    if Path(path).is_file():
        Path(path).unlink()
    return rate


def recording(_runs: int) -> None:
    """`record` on 64 rings that are filled at 2 GB/s"""
    heading("Sink", "`dd` writes, GB/s", "GB fed", "GB/s", "Times a ring was full", "Says that the disk is the limit")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as tmpfs:
        for title, output in [("/dev/null", "/dev/null"), ("a tmpfs", f"{tmpfs}/recording")]:
            environment = prepare([("gzip", 3)] * RING_COUNT, 2e9)
            plain = max(write_zeros(output) for _ in range(2))
            said = subprocess.run([*RECORD, "-a", "-o", output], env=environment, check=True, stderr=subprocess.PIPE,
                                  text=True).stderr
            size, seconds, full = fed()
            limit = re.search(r"the disk is the limit: (.*?), so", said)
            row(title, f"{plain / 1e9:.1f}", f"{size / 1e9:.1f}", f"{size / seconds / 1e9:.2f}", str(full),
                limit[1] if limit else "no")


def own_seconds(pid: int) -> float:
    """The CPU time of ptscope's threads, without that of the one which stands in for the kernel."""
    tasks = [task for task in Path(f"/proc/{pid}/task").iterdir() if (task / "comm").read_text() != "feeder\n"]
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def wait_on_rings(rings: int) -> None:
    environment = prepare([("gzip", 6 * RING_COUNT // rings)] * rings, 1e9)
    with subprocess.Popen([CACHE / "handler", "999", "0", "slow"]) as target:
        command = [*RECORD, "-o", CACHE / "no-hit", "--when", "handle > 1s", "-p", str(target.pid)]
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as process:
            time.sleep(4)
            before, start = own_seconds(process.pid), time.monotonic()
            time.sleep(8)
            share = (own_seconds(process.pid) - before) / (time.monotonic() - start)
            kilobytes = re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]
            said = process.communicate()[1]
        target.kill()
    calls = re.search(r"by probes, with ([\d,]+) calls", said)
    if not calls:
        sys.exit(f"bench: the probes saw no call:\n{said}")
    size, seconds, full = fed()
    row(str(rings), f"{size / seconds / 1e9:.2f}", calls[1], str(full), f"{share:.2%}", f"{int(kilobytes) / 976.6:.0f}")


def share_in_lab(cpus: int, *flags: str) -> str:
    lines = output_of(LAB, "run", f"--cpus={cpus}", "--", "env", f"PTSCOPE={PTSCOPE}", "sh", "-c", IN_LAB, "sh", *flags)
    before, after = map(float, lines.split())
    return f"{(after - before) / 8e9:.1%}"


def waiting(_runs: int) -> None:
    """`record --when` on rings that are filled at 1 GB/s, and in the lab beside `--snapshot`"""
    for program in ("handler", "flood"):
        output_of("gcc", "-O2", "-pthread", "-o", program, PROGRAMS / f"{program}.c")
    heading("Rings", "GB/s", "Calls timed", "Times a ring was full", "Share of a core", "Anonymous MB")
    for rings in (4, RING_COUNT):
        wait_on_rings(rings)
    heading("CPUs in the lab", "`--snapshot`, share of an emulated core", "`--when`")
    for cpus in (1, 4):
        row(str(cpus), share_in_lab(cpus, "--snapshot"), share_in_lab(cpus, "--when", "handle > 9s"))
