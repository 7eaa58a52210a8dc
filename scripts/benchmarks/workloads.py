"""The recordings that the benchmarks decode. Each is made in the lab once, and kept."""

import json
import os
import shlex
import struct
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
LAB = ROOT / "scripts" / "lab"
PTSCOPE = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).absolute() / "release" / "ptscope"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ptscope" / "bench"
LAST_RELEASE = "97c5467"
RECORD_MMAP2, RECORD_AUXTRACE, MISC_BUILD_ID = 10, 71, 0x4000

PYTHON_PROGRAM = """
import ast, collections, difflib, json, re
text = open(difflib.__file__).read()
for _ in range(4):
    tree = ast.parse(text)
    kinds = collections.Counter(type(node).__name__ for node in ast.walk(tree))
    words = sorted(re.findall(r"\\w+", ast.unparse(tree)))
    json.loads(json.dumps([kinds, words], indent=1))
    list(difflib.unified_diff(words[:3000], words[100:3100]))
"""
# In memory, since waiting for the lab's shared files would fill the trace with timing packets.
FILES_BEFORE = "mount -t tmpfs none /mnt; cp -r /usr/lib/python3.11/[a-e]* /mnt; tar cf /dev/null /mnt 2>/dev/null"
FILES = "for n in $(seq 12); do cp -r /mnt /dev/shm/a; tar cC /dev/shm a | cat >/dev/null; rm -r /dev/shm/a; done"

# Each repeats a workload so many times, for a gigabyte of trace.
GIGABYTE = {"gzip-1gb": ("gzip", 24), "python3-1gb": ("python3", 9), "kernel-1gb": ("kernel", 5)}

Argument = str | Path


@dataclass(frozen=True)
class Mapping:
    file: Path
    offset: int
    size: int
    address: int


def output_of(*command: Argument) -> str:
    return subprocess.run(command, cwd=CACHE, check=True, stdout=subprocess.PIPE, text=True).stdout


def last_release() -> Path:
    """Built from this repository's history, with line tables that have inlined functions."""
    folder = CACHE / LAST_RELEASE
    binary = folder / "target" / "release" / "ptscope"
    if not binary.exists():
        folder.mkdir(exist_ok=True)
        output_of("sh", "-c", 'git -C "$0" archive "$1" | tar xC "$2"', ROOT, LAST_RELEASE, folder)
        environment = {**os.environ, "CARGO_TARGET_DIR": "target", "CARGO_PROFILE_RELEASE_DEBUG": "line-tables-only"}
        subprocess.run(["cargo", "build", "--release", "--quiet"], cwd=folder, env=environment, check=True)
    return binary


def command_of(name: str) -> list[Argument]:
    """Writes the workload's input, and returns what `record` is to be given."""
    if name in GIGABYTE:
        once, times = GIGABYTE[name]
        flags = command_of(once)
        command = shlex.join(map(str, flags[flags.index("--") + 1:]))
        return [*flags[:flags.index("--") + 1], "sh", "-c", f"for round in $(seq {times}); do {command}; done"]
    if name == "gzip":
        sources = sorted(Path("/usr/lib/python3.11").rglob("*.py"))
        (CACHE / "text").write_bytes(b"".join(path.read_bytes() for path in sources)[:8_000_000])
        return ["--", "gzip", "--keep", "--force", "text"]
    if name.startswith("python3"):
        terms = {"python3": "", "python3-cyc": "cyc", "python3-mtc6": "mtc_period=6"}[name]
        return ["-e", terms, "--", "/usr/bin/python3", "-c", PYTHON_PROGRAM]
    if name == "threads":
        source = ROOT / "tests" / "programs" / "sorting-threads.cc"
        output_of("g++", "-O1", "-g", "-pthread", "-DROUNDS=17000", source, "-o", "threads")
        return ["--", "./threads"]
    if name == "ls":
        return ["--", "sh", "-c", "ls -lR /usr/include >/dev/null"]
    if name == "ptscope":
        return ["--", last_release(), "report", "--jobs=1", "-i", recording("gzip")]
    if name == "kernel":
        return ["-a", "--kernel", "--no-probe", "--", "sh", "-c", FILES]
    (CACHE / "source.i").write_text(output_of("gcc", "-E", ROOT / "tests" / "ptlab" / "plugin" / "trace.c"))
    cc1 = output_of("gcc", "-print-prog-name=cc1").strip() + " -quiet -O2 -g -fpreprocessed source.i -o source.s"
    return ["--", "sh", "-c", "; ".join([cc1] * 10)] if name == "cc1-tenfold" else ["--", *cc1.split()]


def recording(name: str) -> Path:
    """User code runs on one CPU, so that libipt can be given the trace in one piece."""
    path, truth_file = CACHE / f"{name}.data", CACHE / f"{name}.truth.json"
    if not (path.exists() and truth_file.exists() and truth_file.stat().st_size):
        print(f"recording {name} in the lab", file=sys.stderr)
        cpus, before = (2, FILES_BEFORE) if name.startswith("kernel") else (1, ":")
        lab: list[Argument] = [LAB, "run", f"--cpus={cpus}", f"--truth={truth_file}", "--"]
        record: list[Argument] = [PTSCOPE, "record", "--as-root", "-o", path, *command_of(name)]
        output_of(*lab, "sh", "-c", f'{before}; "$@"', "sh", *record)
    return path


def truth(name: str) -> int:
    """How many instructions the lab ran."""
    return int(json.loads((CACHE / f"{name}.truth.json").read_text())["total"]["instructions"])


def untraced_seconds(name: str) -> float:
    """The least user time of the workload's command on this machine, outside the lab."""
    command = command_of(name)
    times: list[float] = []
    for _ in range(5):
        with subprocess.Popen(command[command.index("--") + 1:], cwd=CACHE) as process:
            usage = os.wait4(process.pid, 0)[2]
        times.append(usage.ru_utime)
    return min(times)


def records(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The type, the misc field and the body of each record. The body of a trace record is its trace."""
    data = (path / "data").read_bytes()
    at, size = struct.unpack_from("<QQ", data, 40)
    end = at + size
    while at < end:
        kind, misc, size = struct.unpack_from("<IHH", data, at)
        body, at = data[at + 8:at + size], at + size
        if kind == RECORD_AUXTRACE:
            (size,) = struct.unpack_from("<Q", body)
            body, at = data[at:at + size], at + size
        yield kind, misc, body


def unpack(name: str) -> tuple[Path, list[Mapping]]:
    """The bare trace and the mappings, for programs that read no perf.data."""
    path, mappings = recording(name), []
    with path.with_suffix(".pt").open("wb") as file:
        for kind, misc, body in records(path):
            if kind == RECORD_AUXTRACE:
                file.write(body)
            elif kind == RECORD_MMAP2 and misc & MISC_BUILD_ID:
                address, size, offset, length = struct.unpack_from("<QQQB", body, 8)
                build_id = body[36:36 + length].hex()
                folder = path / "buildid" / ".build-id" / build_id[:2] / build_id[2:]
                code = next(entry for entry in folder.iterdir() if entry.name != "debug")
                mappings.append(Mapping(code, offset, size, address))
    return path.with_suffix(".pt"), mappings
