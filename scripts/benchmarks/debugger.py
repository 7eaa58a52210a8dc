"""How soon gdb has its prompt on a billion instructions, how fast it moves, and how much memory the server takes."""

import json
import random
import re
import subprocess
import time
from pathlib import Path

from .speed import heading, measure, report, row
from .viewer import peak_megabytes, percentile_95
from .workloads import PTSCOPE, ROOT, output_of, recording, truth

PLACES = 25
# Debian's programs have no lines, so they are stepped by instructions.
STEPS = {"threads": ["step", "next"], "python3": ["stepi", "nexti"], "gzip": ["stepi", "nexti"]}


class Gdb:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        self.process = process

    def run(self, command: str) -> str:
        assert self.process.stdin and self.process.stdout
        print(f"{command}\necho \\ndone\\n", file=self.process.stdin, flush=True)
        return "".join(iter(self.process.stdout.readline, "done\n"))

    def seconds_of(self, command: str) -> float:
        started = time.perf_counter()
        self.run(command)
        return time.perf_counter() - started

    def now(self) -> float:
        return float(re.findall(r"at ([\d.]+), in thread", self.run("monitor time"))[0])


def hardest_breakpoint(name: str, gdb: Gdb) -> int:
    """An instruction that never runs, in a function that runs throughout. No piece can be skipped for it."""
    program = Path(re.findall(r'Symbols from "(.*)"', gdb.run("info files"))[0])
    entry = int(re.findall(r"AT_ENTRY.* (0x\w+)", gdb.run("info auxv"))[0], 16)
    bias = entry - int.from_bytes(program.read_bytes()[24:32], "little")
    functions = json.loads(output_of(*report(name)))["functions"]
    own = (function["name"] for function in functions if Path(function["object"]).name == program.name)
    listings = (json.loads(output_of(*report(name, "--annotate", each)))["annotations"][0] for each in own)
    unused = (line for listing in listings for line in listing["instructions"] if line["count"] == 0)
    return bias + int(next(unused)["address"], 16)


def debug(runs: int) -> None:
    """`debug` on a billion instructions, in gdb"""
    output_of(ROOT / "scripts" / "install-packages", "gdb")
    heading("Workload", "Instructions", "`report`", "First prompt", "A step, p95", "`reverse-continue`", "Server MB")
    for name, steps in STEPS.items():
        plain, started = measure(report(name, "--jobs=2"), runs).wall, time.perf_counter()
        command = [str(PTSCOPE), "debug", "--jobs=2", "-i", str(recording(name)), "--", "-nx"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                              text=True) as process:
            gdb = Gdb(process)
            gdb.run("")
            prompt, end = time.perf_counter() - started, gdb.now()
            gdb.run(f"break *{hardest_breakpoint(name, gdb)}")
            back = gdb.seconds_of("reverse-continue")
            gdb.run("delete")
            start, chance, times = gdb.now(), random.Random(1), []
            for _ in range(PLACES):
                gdb.run(f"monitor time {chance.uniform(start, end):.9f}")
                times += [gdb.seconds_of(way + step) for way in ["", "reverse-"] for step in 2 * steps]
            server = int(output_of("pgrep", "--newest", "--full", f"^{PTSCOPE} gdbserver"))
            row(name, f"{truth(name) / 1e9:.2f} billion", f"{plain:.2f} s", f"{prompt:.2f} s, {prompt / plain:.1f}×",
                f"{percentile_95(times) * 1000:.0f} ms", f"{back:.2f} s, {back / plain:.1f}×",
                f"{peak_megabytes(server):.0f}")
