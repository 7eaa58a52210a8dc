# SPDX-License-Identifier: GPL-2.0-or-later
"""The folder that holds kernels, builds and saved machines."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "ptlab"
# A file in each kernel's and each build's folder, touched at every use.
STAMP = "last-used"
UNUSED_LIFETIME = 7 * 24 * 3600


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    with open(path, "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def remove_unused(folders: Iterable[Path]) -> None:
    """Leaves alone whatever has no stamp."""
    for folder in folders:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            if time.time() - (folder / STAMP).stat().st_mtime > UNUSED_LIFETIME:
                shutil.rmtree(folder, ignore_errors=True)
