# SPDX-License-Identifier: GPL-2.0-or-later
"""Installs the programs that the lab needs on the host."""

import os
import subprocess
import sys

from . import LabError

# The tools that come with a kernel's headers need libelf1 and pahole.
PACKAGES = ["qemu-system-x86", "gcc", "libc6-dev", "make", "kmod", "e2fsprogs", "linux-perf",
            "libipt-dev", "libelf1", "pahole"]


def _is_installed(package):
    query = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", package]
    return subprocess.run(query, capture_output=True, text=True).stdout.startswith("installed")


def install():
    missing = [package for package in PACKAGES if not _is_installed(package)]
    if not missing:
        return
    apt = [] if os.geteuid() == 0 else ["sudo"]
    apt += ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-o", "DPkg::Lock::Timeout=300"]
    # A source that is out of reach need not matter, so only the installation is checked.
    subprocess.run([*apt, "update"], stdout=sys.stderr)
    install = [*apt, "install", "--yes", "--no-install-recommends", *missing]
    if subprocess.run(install, stdout=sys.stderr).returncode:
        raise LabError(f"cannot install {' '.join(missing)}")
