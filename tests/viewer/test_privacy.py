"""Who gets an answer from a server that this test has started, and as whom it runs."""

import http.client
import os
import signal
import subprocess
import unittest
import urllib.parse
from pathlib import Path

from benchmarks.page import Server, serving, until


def get(url, path, host=None):
    connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
    connection.request("GET", path, headers={"Host": host} if host else {})
    with connection.getresponse() as answer:
        answer.read()
    connection.close()
    return answer


def user_ids(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(line for line in lines if line.startswith("Uid")).split()[1:]


class Privacy(unittest.TestCase):
    def setUp(self):
        # It stands in for the desktop's opener, and keeps the URL that a browser would get.
        Path("xdg-open").write_text(f"#!/bin/sh\ncd {os.getcwd()} && echo $1 >opening && mv opening opened\n")
        Path("xdg-open").chmod(0o755)
        Path("opened").unlink(missing_ok=True)
        self.with_opener = ["env", f"PATH={os.getcwd()}:{os.environ['PATH']}"]

    def test_it_takes_the_token_and_a_local_name(self):
        with serving("ptscope", "view", "--no-open") as server:
            self.assertRegex(server.url, r"^http://127\.0\.0\.1:\d+/[0-9a-f]{32}/$")
            home = urllib.parse.urlsplit(server.url).path
            for path in ["/", "/status", f"/{'0' * 32}/status", f"{home}../status", f"{home}told-apart.c"]:
                self.assertEqual(get(server.url, path).status, 403, path)
            for host, status in [("localhost:9", 200), ("example.com", 403), ("127.0.0.1.example.com:80", 403)]:
                self.assertEqual(get(server.url, f"{home}status", host).status, status, host)
            self.assertIn("default-src 'none'", get(server.url, home).headers["Content-Security-Policy"])
            self.assertNotIn("0", user_ids(server.process.pid))

    def test_the_url_that_a_browser_gets_works_once(self):
        with serving(*self.with_opener, "ptscope", "view") as server:
            until(Path("opened").exists)
            path = urllib.parse.urlsplit(Path("opened").read_text().strip()).path
            self.assertEqual(get(server.url, path).headers["Location"], urllib.parse.urlsplit(server.url).path)
            self.assertEqual(get(server.url, path).status, 403)

    def test_a_port_that_is_taken_is_named(self):
        with serving("ptscope", "view", "--no-open") as server:
            port = urllib.parse.urlsplit(server.url).port
            second = subprocess.run(["ptscope", "view", f"--port={port}"], capture_output=True, text=True)
            self.assertEqual((second.returncode, second.stdout), (1, ""))
            self.assertIn(f"cannot listen on port {port}", second.stderr)

    def test_record_goes_on_to_the_viewer_and_a_signal_ends_both(self):
        command = [*self.with_opener, "ptscope", "record", "--software", "--view", "-o", "viewed.data", "true"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as recorder:
            server = Server(recorder)
            self.assertGreater(server.complete_status()["processes"][0]["tracks"][0]["calls"], 0)
            until(Path("opened").exists)
            self.assertNotEqual(Path("opened").stat().st_uid, 0)
            recorder.send_signal(signal.SIGINT)
            # The viewer holds the pipe too.
            self.assertEqual(recorder.stdout.read(), "")
