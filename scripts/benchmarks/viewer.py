"""How soon `view` shows a gigabyte of trace, how fast it answers, and how much memory it takes."""

import math
import random
import re
import statistics
import time
from pathlib import Path
from typing import Any

from .page import Server, chromium, serving, until
from .speed import heading, measure, report, row
from .workloads import GIGABYTE, PTSCOPE, ROOT, output_of, recording

MOVES = 200
IS_DRAWN = 'return document.getElementById("plot").ariaBusy === "false"'
# Moves to a window as a link does. Gives the milliseconds of its longest question, and those until all is drawn.
MOVE = """
    const [hash, done] = arguments, start = performance.now(), plot = document.getElementById("plot");
    const questions = () => performance.getEntriesByType("resource").filter(({ name }) => name.includes("timeline?"));
    const times = () => [Math.max(0, ...questions().map(({ duration }) => duration)), performance.now() - start];
    const look = () => plot.ariaBusy === "false" ? done(times()) : setTimeout(look, 1);
    performance.clearResourceTimings();
    addEventListener("hashchange", look, { once: true });
    location.hash = hash;
"""


def peak_megabytes(pid: int) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) * 1024 / 1e6


def page_megabytes(browser: Any) -> float:
    """The peak of the largest process that renders for this browser."""
    pids = [browser.service.process.pid]
    for pid in pids:
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            pids += map(int, children.read_text().split())
    return max(peak_megabytes(pid) for pid in pids if b"--type=renderer" in Path(f"/proc/{pid}/cmdline").read_bytes())


def windows(status: Any) -> list[tuple[float, float]]:
    """Anywhere in the run, and as likely to be of any power of ten, from a microsecond to the whole."""
    (first, last), chance = status["extent"], random.Random(1)
    lengths = [10 ** chance.uniform(3, math.log10(last - first)) for _ in range(MOVES)]
    return [(start := chance.uniform(first, last - length), start + length) for length in lengths]


def hash_of(server: Server, start: float, end: float) -> str:
    """A view of that window in which each track is open that has calls in it."""
    depths = server.ask("timeline", **{"from": start}, to=end, pixels=1, tracks="")["depths"]
    return f"#window={start},{end}&opened={','.join(track for track, depth in depths.items() if depth)}"


def percentile_95(values: list[float]) -> float:
    return statistics.quantiles(values, n=20)[-1]


def view(runs: int) -> None:
    """`view` on a gigabyte of trace, with its page in Chromium"""
    output_of(ROOT / "scripts" / "install-packages", "chromium", "chromium-driver", "python3-selenium")
    heading("Workload", "MB of trace", "`report`", "First calls", "Overview", "Answered, p50", "p95", "Drawn, p95",
            "Server MB", "Page MB")
    for name in [*GIGABYTE, "cc1-tenfold"]:
        size, plain = (recording(name) / "data").stat().st_size, measure(report(name, "--jobs=2"), runs).wall
        started = time.perf_counter()
        with serving(PTSCOPE, "view", "--no-open", "--jobs=2", "-i", recording(name)) as server:
            until(lambda: server.ask("status")["processes"])
            first = time.perf_counter() - started
            status = server.complete_status()
            overview = time.perf_counter() - started
            with chromium() as browser:
                browser.get(server.url)
                until(lambda: browser.execute_script(IS_DRAWN))
                moves = [browser.execute_async_script(MOVE, hash_of(server, *window)) for window in windows(status)]
                answered, drawn = [list(times) for times in zip(*moves)]
                page = page_megabytes(browser)
            row(name, f"{size / 1e6:.0f}", f"{plain:.1f} s", f"{first:.2f} s",
                f"{overview:.1f} s, {overview / plain:.1f}×", f"{statistics.median(answered):.0f} ms",
                f"{percentile_95(answered):.0f} ms", f"{percentile_95(drawn):.0f} ms",
                f"{peak_megabytes(server.process.pid):.0f}", f"{page:.0f}")
