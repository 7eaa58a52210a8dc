"""`live` under more trace than it can decode, under none, and under a churn of processes."""

import json
import os
import pty
import re
import shutil
import subprocess
import sys
import termios
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .speed import heading, report, row
from .workloads import CACHE, HERE, LAB, PTSCOPE, Argument, output_of, unpack

RINGS = CACHE / "rings"
RATE = 1e9
LIVE: list[Argument] = [PTSCOPE, "live", "-a", "--no-probe", "--jobs=1"]
# For each CPU, its workload and how often that is fed. Unequal CPUs show whether skipping favours any.
PLANS = {
    "1 CPU": [("python3", 64)],
    "64 CPUs": [("python3", 1)] * 32 + [("cc1", 4)] * 16 + [("gzip", 3)] * 16,
}

CHURN = """script -qec 'stty rows 24 cols 80; exec "$PTSCOPE" live -a --kernel --duration 600s' /dev/null >/dev/null &
    view=$!; sleep 20; pid=$(pgrep -x ptscope)
    for worker in 1 2; do timeout 570 sh -c 'while :; do /bin/true; sh -c "exec env true"; done' & done
    for minute in 1 2 3 4 5 6 7 8 9; do
        sleep 55; echo $(grep RssAnon /proc/$pid/status) $(ls /proc/$pid/fd | wc -l) $(grep processes /proc/stat)
    done
    wait $view"""


def prepare(plan: list[tuple[str, int]], rate: float) -> dict[str, str]:
    """Returns the environment in which ptscope finds rings that are filled to `plan`."""
    output_of("gcc", "-O2", "-Wall", "-shared", "-fPIC", "-o", "rings.so", HERE / "rings.c", "-lipt")
    shutil.rmtree(RINGS, ignore_errors=True)
    (RINGS / "intel_pt" / "caps").mkdir(parents=True)
    # So slow a crystal keeps the recorded MTC packets from running ahead of the present.
    device = {"type": "8", "tsc_art_ratio": "1:4", "caps/mtc": "1", "caps/mtc_periods": "249"}
    for name, text in device.items():
        (RINGS / "intel_pt" / name).write_text(text)
    for name in ("online", "present"):
        (RINGS / name).write_text(f"0-{len(plan) - 1}")
    unpacked = {name: unpack(name) for name in dict(plan)}
    sizes = [rounds * unpacked[name][0].stat().st_size for name, rounds in plan]
    for cpu, (name, rounds) in enumerate(plan):
        trace, mappings = unpacked[name]
        lines = [f"{each.address} {each.size} {each.offset} {each.file}\n" for each in mappings]
        (RINGS / f"cpu{cpu}").write_text("".join([f"{rate * sizes[cpu] / sum(sizes)} {rounds} {trace}\n", *lines]))
    return {**os.environ, "LD_PRELOAD": str(CACHE / "rings.so"), "RINGS": str(RINGS), "TERM": "xterm"}


def shares(reports: Iterable[tuple[Any, int]]) -> dict[tuple[str, str], float]:
    """Of each function, over reports that each count so many times."""
    counts: Counter[tuple[str, str]] = Counter()
    for found, weight in reports:
        for function in found["functions"]:
            counts[function["build_id"], function["address"]] += weight * function["instructions"]
    return {key: count / counts.total() for key, count in counts.most_common(1000)}


def on_terminal(environment: dict[str, str], *flags: str) -> tuple["subprocess.Popen[bytes]", int]:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    process = subprocess.Popen([*LIVE, *flags], env=environment, stdin=theirs, stdout=theirs, stderr=theirs)
    os.close(theirs)
    return process, ours


def watch_screen(environment: dict[str, str]) -> tuple[float, float]:
    """The longest time between two redraws while trace is fed, and the most anonymous memory at any."""
    (process, terminal), redraws, peak = on_terminal(environment), [], 0
    while os.read(terminal, 1 << 16) and not (RINGS / "fed").exists():
        redraws.append(time.monotonic())
        peak = max(peak, int(re.findall(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[0]))
    subprocess.run(["cat"], stdin=terminal, capture_output=True, check=False)
    if process.wait():
        sys.exit("bench: live failed")
    return max(later - earlier for earlier, later in zip(redraws, redraws[1:])), peak * 1024 / 1e6


def flood(_runs: int) -> None:
    """`live` on rings that are filled at 1 GB/s"""
    heading("Rings", "GB fed", "GB/s", "Times a ring was full", "Decoded", "Bytes unaccounted for",
            "Worst share of the top ten, points off", "Longest wait for a 500 ms redraw", "Peak anonymous MB")
    for title, plan in PLANS.items():
        environment = prepare(plan, RATE)
        with (CACHE / "output").open("w") as output:
            subprocess.run([*LIVE, "--json"], env=environment, stdout=output, check=True)
        intervals = [json.loads(line) for line in (CACHE / "output").open()]
        fed, seconds, full = map(float, (RINGS / "fed").read_text().split())
        traced, decoded = (sum(each["totals"][key] for each in intervals) for key in ("trace_bytes", "decoded_bytes"))
        # The feeder holds trace back while a ring is full, which looks like time without trace.
        if {gap["cause"] for each in intervals for gap in each["gaps"]} - {"skipped", "untraced"}:
            sys.exit(f"bench: {title}: there are other gaps than skipped ones; see {CACHE / 'output'}")
        rounds = Counter(name for name, count in plan for _ in range(count))
        whole = shares((json.loads(output_of(*report(name))), count) for name, count in rounds.items())
        seen = shares((each, 1) for each in intervals)
        error = max(abs(share - seen.get(key, 0)) for key, share in list(whole.items())[:10])
        (RINGS / "fed").unlink()
        wait, peak = watch_screen(environment)
        row(title, f"{fed / 1e9:.1f}", f"{fed / seconds / 1e9:.2f}", f"{full:.0f}", f"{decoded / traced:.1%}",
            f"{fed - traced:.0f}", f"{100 * error:.2f}", f"{1000 * wait:.0f} ms", f"{peak:.0f}")


def idle(_runs: int) -> None:
    """the cost of the live screen when nothing runs"""
    heading("Rings", "Share of a core")
    for title, plan in PLANS.items():
        process, terminal = on_terminal(prepare([("gzip", 1)] * len(plan), 0), "--duration=14s")
        ticks = []
        for pause in (3, 10):
            time.sleep(pause)
            ticks.append(sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().split()[13:15])))
        subprocess.run(["cat"], stdin=terminal, capture_output=True, check=False)
        process.wait()
        row(title, f"{(ticks[1] - ticks[0]) / os.sysconf('SC_CLK_TCK') / 10:.1%}")


def churn(_runs: int) -> None:
    """ten minutes of `live -a --kernel` in the lab, while processes come and go"""
    lines = output_of(LAB, "run", "--timeout=900", "--", "env", f"PTSCOPE={PTSCOPE}", "TERM=xterm", "sh", "-c", CHURN)
    heading("Minute", "Anonymous MB", "Descriptors", "Processes started")
    for minute, line in enumerate(lines.splitlines(), 1):
        kilobytes, descriptors, processes = re.findall(r"\d+", line)
        row(str(minute), f"{int(kilobytes) * 1024 / 1e6:.0f}", descriptors, processes)
