"""What watching the pages of a process's text costs."""

import subprocess
import time
from pathlib import Path

from .load import prepare
from .recorder import RECORD
from .speed import heading, row
from .workloads import CACHE, HERE, output_of

SECONDS = 20


def collector_seconds(pid: int) -> float:
    """In plain `record`, the main thread collects."""
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def pages(_runs: int) -> None:
    """`record -p` of a busy process with 1,000 executable mappings"""
    output_of("gcc", "-O2", "-o", "mappings", HERE / "mappings.c")
    heading("Executable mappings", "Reads a second", "The collector's share of a core")
    environment = prepare([("gzip", 1)], 1e5)
    with subprocess.Popen([CACHE / "mappings"], stdout=subprocess.PIPE) as target:
        assert target.stdout and target.stdout.readline()
        count = Path(f"/proc/{target.pid}/maps").read_text().count(" r-xp ")
        environment["RINGS_PID"] = str(target.pid)
        command = [*RECORD, "-o", "/dev/null", "-p", str(target.pid)]
        with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
            def reads() -> int:
                return int(Path(f"/proc/{process.pid}/io").read_text().split("syscr:")[1].split()[0])

            time.sleep(4)
            before = collector_seconds(process.pid), reads()
            time.sleep(SECONDS)
            seconds, calls = collector_seconds(process.pid) - before[0], reads() - before[1]
            process.terminate()
        target.kill()
    row(str(count), f"{calls / SECONDS:.0f}", f"{seconds / SECONDS:.2%}")
