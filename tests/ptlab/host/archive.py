# SPDX-License-Identifier: GPL-2.0-or-later
"""Downloads from any Debian release, without root and without touching the host's apt state."""

import re
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from . import LabError

HOST_SUITE = "bookworm"
# The host's proxies and keys apply, but not its hooks or the indexes that other programs ask for.
CONFIGURATION = """
#clear APT::Update;
#clear APT::Default-Release;
#clear Acquire::IndexTargets::deb::DEP-11;
#clear Acquire::IndexTargets::deb::Contents-deb;
Acquire::Languages "none";
Acquire::Retries "3";
"""
# The highest version wins, even if it is in experimental.
PREFERENCES = "Package: *\nPin: release *\nPin-Priority: 500\n"


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    # Of alternatives, only the first.
    depends: tuple[str, ...]


def _mirror(suite: str) -> str:
    """The address from which the host would get `suite`."""
    if suite.endswith("-security"):
        label, own_suites = "Debian-Security", [f"{HOST_SUITE}-security"]
    else:
        label, own_suites = "Debian", [f"{HOST_SUITE}-updates", HOST_SUITE]
    # Labels are the surer sign, but are unknown until the host has run `apt-get update`.
    for query in [[f"Label: {label}"], *(["--no-release-info", f"Release: {own}"] for own in own_suites)]:
        command = ["apt-get", "indextargets", "--format=$(REPO_URI)", *query, "Component: main"]
        if addresses := subprocess.run(command, capture_output=True, text=True).stdout.split():
            return addresses[0]
    raise LabError(f"apt has no source for {own_suites[-1]}, so there is no mirror to get {suite} "
                   "from; add one to apt's sources and run `apt-get update`")


def _parse(stanza: str) -> Package:
    fields = dict(re.findall(r"^(\w+): (.*)", stanza, re.MULTILINE))
    depends = re.findall(r"(?:^|, )([^ ,:]+)", fields.get("Depends", ""))
    return Package(fields["Package"], fields["Version"], tuple(depends))


class Archive:
    """Some of Debian's suites, as seen by an apt that keeps all its state in `folder`."""

    def __init__(self, folder: Path, suites: Iterable[str]) -> None:
        self._folder = folder
        for name in ("lists/partial", "cache", "empty"):
            (folder / name).mkdir(parents=True)
        sources = "".join(f"deb [arch=amd64] {_mirror(suite)} {suite} main\n" for suite in suites)
        files = {"sources.list": sources, "apt.conf": CONFIGURATION, "preferences": PREFERENCES, "status": ""}
        for name, text in files.items():
            (folder / name).write_text(text)
        # A suite that is out of reach need not matter: another may have the package.
        update = self._apt("apt-get", "update", "--error-on=any")
        if update.returncode:
            print(f"ptlab: some package lists are out of reach\n{update.stderr.strip()}", file=sys.stderr)

    def _apt(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        places = {"Etc::SourceList": "sources.list", "Etc::SourceParts": "empty",
                  "Etc::Preferences": "preferences", "Etc::PreferencesParts": "empty",
                  "State::Lists": "lists", "State::Status": "status", "Cache": "cache"}
        options = [f"--option=Dir::{key}={self._folder / name}" for key, name in places.items()]
        return subprocess.run([program, "--config-file=apt.conf", *options, *arguments], cwd=self._folder,
                              stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")

    def packages(self, prefix: str) -> dict[str, Package]:
        """The highest version of each package whose name starts with `prefix`."""
        stanzas = self._apt("apt-cache", "dumpavail").stdout.split("\n\n")
        found = (_parse(stanza) for stanza in stanzas if stanza.startswith(f"Package: {prefix}"))
        return {package.name: package for package in found}

    def unpack(self, packages: Iterable[Package], root: Path) -> None:
        for package in packages:
            result = self._apt("apt-get", "download", f"{package.name}={package.version}")
            if result.returncode:
                raise LabError(f"cannot download {package.name}; check the network and the free "
                               f"space, and try again\n{result.stderr.strip()}")
            [file] = self._folder.glob(f"{package.name}_*.deb")
            if subprocess.run(["dpkg", "-x", file, root], stdout=sys.stderr).returncode:
                raise LabError(f"cannot unpack {package.name}; check the free space in {root.parent}")
            file.unlink()
