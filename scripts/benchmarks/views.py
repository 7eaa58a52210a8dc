"""What each view of a recording costs, in time and in memory."""

import json

from .speed import PROGRAMS, checked_size, heading, measure, measure_last_release, report, row
from .workloads import PTSCOPE, Argument, output_of, recording

VIEWS = {
    "`report`": ["report", "--json"],
    "`--annotate`": ["report", "--json", "--annotate={}"],
    "`--by line`": ["report", "--json", "--by=line"],
    "`--latency`": ["report", "--json", "--latency={}"],
    "`--inline`": ["report", "--json", "--inline"],
    "the tree": ["export", "--format=folded"],
    "`script`": ["script"],
    "`script --show calls`": ["script", "--show=calls"],
    "`explain`": ["explain", "{}"],
    "a timeline": ["export", "--format=perfetto"],
}


def commands(name: str, titles: list[str], jobs: int) -> list[list[Argument]]:
    """A view of one function gets the one that has the most instructions among those with a name."""
    functions = json.loads(output_of(*report(name)))["functions"]
    busiest = next(each["name"] for each in functions if each["calls"] and "0x" not in each["name"])
    return [[PTSCOPE, *(word.format(busiest) for word in VIEWS[title]), f"--jobs={jobs}", "-i", recording(name)]
            for title in titles]


def views(runs: int) -> None:
    """the time of other views beside that of a plain report"""
    titles = ["`report`", "`--annotate`", "`--by line`", "`--latency`", "`--inline`", "the tree"]
    heading("Workload", *titles)
    for name in [*PROGRAMS, "kernel"]:
        plain, *others = (measure(command, runs).cpu for command in commands(name, titles, jobs=1))
        row(name, f"{plain:.2f} s", *(f"{other / plain:.2f}×" for other in others))


def options(runs: int) -> None:
    """what each option adds to its view, on a small recording and on large ones"""
    report, folded, listing = ["report", "--json"], ["export", "--format=folded"], ["script", "--show=calls"]
    views = {
        "`--sort elapsed`": (report, "--sort=elapsed"),
        "`--hide`": (report, "--hide=libc"),
        "`--only`": (report, "--only=*a*"),
        "`--time -1ms,`": (report, "--time=-1ms,"),
        "`--weight elapsed`": (folded, "--weight=elapsed"),
        "the tree with `--hide`": (folded, "--hide=libc"),
        "`--last`": (listing, "--last=100"),
    }
    heading("Workload", *views)
    for name in ["ls", "python3", "kernel"]:
        flags: list[Argument] = ["--jobs=1", "-i", recording(name)]
        # A listing of all calls takes too long on the largest.
        cells = ["" if view == listing and name == "kernel" else ratio([PTSCOPE, *view, *flags], option, runs)
                 for view, option in views.values()]
        row(name, *cells)


def ratio(command: list[Argument], option: str, runs: int) -> str:
    return f"{measure([*command, option], runs).cpu / measure(command, runs).cpu:.2f}×"


def calls(runs: int) -> None:
    """the speed of views that need stacks or single calls, beside the last release"""
    titles = ["the tree", "a timeline", "`explain`", "`script --show calls`"]
    heading("Workload", *titles)
    for name in ["gzip", "cc1"]:
        row(name, *(beside_last_release(command, runs) for command in commands(name, titles, jobs=1)))


def beside_last_release(command: list[Argument], runs: int) -> str:
    ours = measure(command, runs).cpu
    return f"{ours:.2f} s, {measure_last_release(command, runs).cpu / ours:.2f}×"


def memory(_runs: int) -> None:
    """peak MB with 2 workers, and at ten times the trace"""
    titles = ["`report`", "`--latency`", "`script`", "a timeline"]
    heading("Workload", "MB of trace", *titles)
    for name in [*PROGRAMS, "kernel", "cc1-tenfold"]:
        peaks = (measure(command, 1).megabytes for command in commands(name, titles, jobs=2))
        row(name, f"{checked_size(name) / 1e6:.0f}", *(f"{peak:.0f}" for peak in peaks))


def lines(runs: int) -> None:
    """views that follow lines by stack, on a program that has DWARF throughout"""
    name = "ptscope"
    views = {
        "`report`": ["report", "--json"],
        "`--inline`": ["report", "--json", "--inline"],
        "the tree": ["export", "--format=folded"],
        "the tree with `--inline`": ["export", "--format=folded", "--inline"],
        "pprof": ["export", "--format=pprof"],
        "callgrind": ["export", "--format=callgrind"],
    }
    heading("Workload", *views)
    flags: list[Argument] = ["--jobs=1", "-i", recording(name)]
    row(name, *(beside_last_release([PTSCOPE, *view, *flags], runs) for view in views.values()))
