"""Decoding recordings, beside libipt and perf."""

import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .workloads import (CACHE, HERE, PTSCOPE, Argument, last_release, output_of, recording, truth, unpack,
                        untraced_seconds)

# The mean is taken over these.
PROGRAMS = ["gzip", "python3", "cc1"]
WORKLOADS = [*PROGRAMS, "kernel", "python3-cyc", "python3-mtc6"]
MIN_TRACE_BYTES = 30_000_000


@dataclass(frozen=True)
class Timing:
    cpu: float
    wall: float
    megabytes: float


def measure(command: Sequence[Argument], runs: int, output: Path = Path(os.devnull)) -> Timing:
    """The least of each figure over `runs` fresh processes. CPU time is user plus system time, over all threads."""
    timings = []
    for _ in range(runs):
        # A child's peak memory starts from its parent's, so something small has to come between.
        with output.open("w") as file:
            started = time.perf_counter()
            process = subprocess.Popen(["/usr/bin/time", "-f%M", "-o", CACHE / "peak", *command], stdout=file)
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            sys.exit(f"bench: {command[0]} failed")
        wall = time.perf_counter() - started
        peak = int((CACHE / "peak").read_text())
        timings.append(Timing(usage.ru_utime + usage.ru_stime, wall, peak * 1024 / 1e6))
    return Timing(cpu=min(timing.cpu for timing in timings),
                  wall=min(timing.wall for timing in timings),
                  megabytes=min(timing.megabytes for timing in timings))


def measure_last_release(command: Sequence[Argument], runs: int) -> Timing:
    """`command` is one of ptscope's."""
    return measure([last_release(), *command[1:]], runs)


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)


def heading(*cells: str) -> None:
    print()
    row(*cells)
    print("|---|" + "--:|" * (len(cells) - 1))


def report(name: str, *flags: str) -> list[Argument]:
    return [PTSCOPE, "report", "-i", recording(name), "--json", *flags]


def perf(name: str, *arguments: str) -> list[Argument]:
    return ["perf", "--buildid-dir", recording(name) / "buildid", *arguments, "-f", "-i", recording(name)]


def checked_size(name: str) -> int:
    """The bytes of trace, once the report has proved exact for any number of workers."""
    (text, *others) = (output_of(*report(name, f"--jobs={jobs}")) for jobs in (1, 2, 5))
    found = json.loads(text)
    if found["totals"]["instructions"] != truth(name) or found["gaps"]:
        sys.exit(f"bench: {name}: the lab ran {truth(name)}, and the report has {found['totals']} {found['gaps']}")
    if any(other != text for other in others):
        sys.exit(f"bench: {name}: the report depends on --jobs")
    if found["totals"]["trace_bytes"] < MIN_TRACE_BYTES:
        sys.exit(f"bench: {name}: the trace is too short; lengthen the workload and delete {recording(name)}")
    return int(found["totals"]["trace_bytes"])


def libipt(name: str, runs: int) -> Timing:
    trace, mappings = unpack(name)
    image = [str(field) for each in mappings for field in (each.file, each.offset, each.size, each.address)]
    timing = measure([CACHE / "ipt-blocks", trace, *image], runs, CACHE / "output")
    if int((CACHE / "output").read_text()) != truth(name):
        sys.exit(f"bench: {name}: libipt does not count what the lab ran")
    return timing


def peers(runs: int) -> None:
    """`report --jobs 1` beside the last release, libipt's block decoder and `perf report`"""
    output_of("gcc", "-O2", "-Wall", "-o", "ipt-blocks", HERE / "ipt-blocks.c", "-lipt")
    heading("Workload", "MB of trace", "Million instructions", "ptscope", "With AVX2 alone", "The last release",
            "libipt", "perf", "Cores for one busy core")
    ratios: list[dict[str, float]] = [{}, {}, {}, {}]
    for name in WORKLOADS:
        size, ours = checked_size(name) / 1e6, measure(report(name, "--jobs=1"), runs).cpu
        cells = [name, f"{size:.0f}", f"{truth(name) / 1e6:.0f}", f"{ours:.2f} s, {size / ours:.0f} MB/s"]
        others = [measure(["env", "PTSCOPE_NO_AVX512=1", *report(name, "--jobs=1")], runs),
                  measure_last_release(report(name, "--jobs=1"), runs),
                  None if name == "kernel" else libipt(name, min(runs, 2)),
                  measure(perf(name, "report", "--itrace=i1000i", "--stdio"), 1)]
        for peer, column in zip(others, ratios):
            if peer:
                column[name] = peer.cpu / ours
            cells.append(f"{peer.cpu:.3g} s, {column[name]:.1f}×" if peer else "")
        row(*cells, "" if name == "kernel" else f"{ours / untraced_seconds(name):.1f}")
    means = (statistics.geometric_mean(column[name] for name in PROGRAMS) for column in ratios)
    row("geometric mean of the first three", "", "", "", *(f"{mean:.1f}×" for mean in means), "")


def stages(name: str) -> dict[str, float]:
    log = subprocess.run(report(name, "--jobs=1"), env={**os.environ, "PTSCOPE_DEBUG": "1"}, capture_output=True,
                         text=True, check=True).stderr
    return {stage: float(seconds) for stage, seconds in re.findall(r"stage (\w+) took ([\d.]+) s", log)}


def workers(runs: int) -> None:
    """what a second worker gains, and the share of the stages that have one thread"""
    heading("Workload", "`--jobs 2`, by the clock", "Peak MB", "Read and sequence", "Merge", "Start and report",
            "Workers until a serial stage is the limit")
    for name in WORKLOADS:
        one, two = (measure(report(name, f"--jobs={jobs}"), runs) for jobs in (1, 2))
        spent = min((stages(name) for _ in range(runs)), key=lambda spent: sum(spent.values()))
        rest = max(one.cpu - sum(spent.values()), 0)
        shares = [f"{seconds / one.cpu:.1%}" for seconds in (spent["read"] + spent["sequence"], spent["merge"], rest)]
        limit = spent["decode"] / max(spent["read"], spent["sequence"], spent["merge"])
        row(name, f"{one.wall / two.wall:.2f}×", f"{two.megabytes:.0f}", *shares, f"{limit:.0f}")


def listing(runs: int) -> None:
    """`script --show calls` beside `perf script --call-ret-trace`"""
    heading("Workload", "`script --show calls`", "`perf script --call-ret-trace`")
    for name in ["gzip", "cc1"]:
        ours = measure([PTSCOPE, "script", "--show=calls", "--jobs=1", "-i", recording(name)], runs).cpu
        theirs = measure(perf(name, "script", "--call-ret-trace"), 1).cpu
        row(name, f"{ours:.2f} s", f"{theirs:.1f} s, {theirs / ours:.1f}×")


def seeking(runs: int) -> None:
    """the cost of the middle 1% of a recording's time"""
    heading("Workload", "Whole", "Middle 1%")
    for name in [*WORKLOADS, "cc1-tenfold"]:
        entries = output_of("sh", "-c", '"$0" dump -i "$1" | grep " AUX size"', PTSCOPE, recording(name))
        times = [float(time) for time in re.findall(r" time ([\d.]+)", entries)]
        start, end = (min(times) + share * (max(times) - min(times)) for share in (0.495, 0.505))
        whole = measure(report(name, "--jobs=1"), runs).cpu
        part = measure(report(name, "--jobs=1", f"--time={start:.9f},{end:.9f}"), runs).cpu
        row(name, f"{whole:.2f} s", f"{part:.3f} s, {part / whole:.1%}")
