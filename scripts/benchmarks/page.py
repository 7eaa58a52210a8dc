"""`ptscope view` as a process, and its page in Chromium. The tests use this too."""

import json
import os
import shutil
import subprocess
import time
import urllib.parse
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CHROMIUM_FLAGS = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking",
                  "--disable-component-update", "--disable-sync", "--window-size=1500,950"]

DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def until(look: Callable[[], Any], patience: float = 120) -> Any:
    """Returns the first result of `look` that is true."""
    deadline = time.monotonic() + patience
    while not (found := look()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still {found!r}")
        time.sleep(0.02)
    return found


class Server:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stdout
        self.process = process
        self.url = process.stdout.readline().strip()

    def ask(self, question: str, **parameters: object) -> Any:
        with DIRECT.open(f"{self.url}{question}?{urllib.parse.urlencode(parameters)}") as answer:
            return json.load(answer)

    def complete_status(self) -> Any:
        return until(lambda: (status := self.ask("status"))["stage"] == "complete" and status, patience=600)


@contextmanager
def serving(*command: str | Path) -> Iterator[Server]:
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process)
        finally:
            process.terminate()


def chromium() -> Any:
    from selenium import webdriver
    from selenium.webdriver.chrome.service import Service

    options = webdriver.ChromeOptions()
    for flag in [*CHROMIUM_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    return webdriver.Chrome(options=options, service=Service(shutil.which("chromedriver")))
