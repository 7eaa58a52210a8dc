# SPDX-License-Identifier: GPL-2.0-or-later
"""Debian's kernels, unpacked in the cache and never installed.

Each has a folder named for its version, and each series is a link to one of those. A folder
gets its name only when it is complete and never changes, so using one needs no lock.
"""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from . import LabError, cache
from .archive import HOST_SUITE, Archive, Package

FOLDER = cache.FOLDER / "kernels"
DEFAULT_SERIES = "6.12"
NEWEST = "newest"
HOST_SUITES = (HOST_SUITE, f"{HOST_SUITE}-security")
SUITES = {
    "5.10": ("bullseye", "bullseye-security"),
    "6.1": HOST_SUITES,
    "6.12": HOST_SUITES,
    NEWEST: ("unstable", "experimental"),
}
# Where to look for any other series.
OTHER_SUITES = ("stable", "stable-backports", "testing", "unstable", "experimental")
IMAGE = re.compile(r"linux-image-(?P<release>(?P<series>\d+\.\d+).*(?<!-rt)(?<!-cloud)-amd64)")
# The packages that make up one release, as opposed to the tools that they depend on.
PART = re.compile(r"linux-(image|binary|modules|base|headers|kbuild)-\d.*")


@dataclass(frozen=True)
class Kernel:
    root: Path

    @property
    def image(self) -> Path:
        return self.root / "vmlinuz"

    @property
    def modules(self) -> Path:
        return (self.root / "modules").resolve()

    @property
    def release(self) -> str:
        return self.modules.name

    @property
    def headers(self) -> Path | None:
        """None if the host's compiler is not the one that built the kernel."""
        path = self.root / "headers"
        return path if path.exists() else None


def default_series() -> str:
    return os.environ.get("PTLAB_KERNEL") or DEFAULT_SERIES


def _link_of(series: str) -> Path:
    if series != NEWEST and not re.fullmatch(r"\d+\.\d+", series):
        raise LabError(f"'{series}' is not a kernel series; give --kernel or PTLAB_KERNEL one "
                       f"such as {', '.join(SUITES)}")
    return FOLDER / series


def _parts(name: str, offered: dict[str, Package]) -> list[Package]:
    """The package and the rest of the release that it needs. Raises KeyError if one is missing."""
    needed = (part for other in offered[name].depends if PART.fullmatch(other) for part in _parts(other, offered))
    return list(dict.fromkeys([offered[name], *needed]))


def _numbers(release: str) -> list[int]:
    return [*map(int, re.findall(r"\d+", release.removesuffix("-amd64")))]


def _choose(series: str, suites: tuple[str, ...], offered: dict[str, Package]) -> list[Package]:
    """The packages of the latest release of the series, with its image first."""
    images = [match for match in map(IMAGE.fullmatch, offered) if match and series in (NEWEST, match["series"])]
    for image in sorted(images, key=lambda match: _numbers(match["release"]), reverse=True):
        # Only the host's own Debian release has kernels that match its compiler.
        names = [image[0], *([f"linux-headers-{image['release']}"] if suites == HOST_SUITES else [])]
        try:
            return list(dict.fromkeys(part for name in names for part in _parts(name, offered)))
        except KeyError:
            continue  # Signed images reach the archive later than the rest.
    raise LabError(f"found no kernel for '{series}' in Debian's {', '.join(suites)}; check that apt's "
                   f"mirror is in reach and carries those, or choose among {', '.join(SUITES)}")


def _arrange(tree: Path, root: Path) -> None:
    """Gives every release the same layout. `tree` is about to be renamed to `root`."""
    if (tree / "usr/lib/modules").exists():
        (tree / "lib").mkdir(exist_ok=True)
        (tree / "usr/lib/modules").rename(tree / "lib/modules")
    [modules] = (tree / "lib/modules").iterdir()
    release = modules.name
    image = modules / "vmlinuz" if (modules / "vmlinuz").is_file() else tree / f"boot/vmlinuz-{release}"
    (tree / "vmlinuz").symlink_to(image.relative_to(tree))
    (tree / "modules").symlink_to(modules.relative_to(tree))

    headers = tree / f"usr/src/linux-headers-{release}"
    if headers.exists():
        (tree / "headers").symlink_to(headers.relative_to(tree))
        makefile = headers / "Makefile"
        makefile.write_text(makefile.read_text().replace("/usr/src/", f"{root}/usr/src/"))
        # These are absolute so that they also work in the machine's /lib/modules.
        for link in (modules / "build", modules / "source"):
            target = root / "usr/src" / link.readlink().name
            link.unlink()
            link.symlink_to(target)

    if subprocess.run(["/sbin/depmod", "-b", tree, release], stdout=sys.stderr).returncode:
        raise LabError(f"depmod cannot index the modules of {release}; check the free space in {FOLDER}")
    (tree / cache.STAMP).touch()


def _fetch(series: str, scratch: Path) -> Path:
    suites = SUITES.get(series, OTHER_SUITES)
    print(f"ptlab: looking for kernel {series} in Debian's {', '.join(suites)}", file=sys.stderr)
    archive = Archive(scratch / "apt", suites)
    packages = _choose(series, suites, archive.packages("linux-"))
    root = FOLDER / packages[0].version
    if not root.exists():
        print(f"ptlab: unpacking {packages[0].name} in {root}", file=sys.stderr)
        archive.unpack(packages, scratch / "tree")
        _arrange(scratch / "tree", root)
        (scratch / "tree").rename(root)
    return root


def _remove_superseded() -> None:
    current = {path.resolve() for path in FOLDER.iterdir() if path.is_symlink()}
    cache.remove_unused(path for path in FOLDER.iterdir() if path.resolve() not in current)


def unpack(series: str, update: bool) -> None:
    """Gets the latest release of the series, unless one is there and `update` is not set."""
    link = _link_of(series)
    if link.exists() and not update:
        return
    FOLDER.mkdir(parents=True, exist_ok=True)
    with cache.locked(FOLDER / "lock"):
        if link.exists() and not update:
            return
        scratch = FOLDER / "partial"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            root = _fetch(series, scratch)
            (scratch / "link").symlink_to(root.name)
            (scratch / "link").replace(link)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        _remove_superseded()


def find(series: str) -> Kernel:
    link = _link_of(series)
    if not link.exists():
        raise LabError(f"kernel {series} is not unpacked; run `ptlab setup --kernel {series}`")
    kernel = Kernel(link.resolve())
    (kernel.root / cache.STAMP).touch()
    return kernel
