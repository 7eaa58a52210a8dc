"""The server's answers, held to those of the commands. ptscope.data has the kernel, lock-chain.c and reused-id.c."""

import json
import random
import re
import subprocess
import unittest
from collections import Counter
from decimal import Decimal

from benchmarks.page import serving

LINE = re.compile(r"(?P<tid>-?\d+) +(?:\[\d+\] +)?(?P<time>\d+\.\d{9}): (?P<duration>.{15})  (?P<indent> *)"
                  r"(?:\[(?P<depth>\d+)\] )?(?P<close>} )?(?P<name>.*?)(?: \[kernel\])?(?P<open> \{)?"
                  r"(?:  \((?P<remark>resumed|switched out|its .* not seen)\))?$")


def ptscope(*arguments):
    return subprocess.run(["ptscope", *arguments], check=True, stdout=subprocess.PIPE, text=True).stdout


def listed_calls(flags, origin):
    """By thread, (start, depth, name, duration) of each call that `script` has whole, in the order of their starts."""
    calls, stacks = {}, {}
    for line in ptscope("script", "--show=calls", *flags).splitlines():
        if line.startswith("#"):
            continue
        found = LINE.search(line)
        tid, depth = int(found["tid"]), int(found["depth"] or len(found["indent"]) // 2)
        time = int(found["time"].replace(".", "")) - origin
        duration = found["duration"].strip()
        duration = 0 if duration[:1] in ("<", "") else int(duration.removesuffix(" µs").replace(".", ""))
        if found["close"]:
            call = stacks[tid].pop()
            call[3] = None if found["remark"] or call[3] is None else duration
        else:
            call = [time, depth, found["name"], None if found["remark"] else duration]
            calls.setdefault(tid, []).append(call)
            stacks.setdefault(tid, []).extend([call] if found["open"] else [])
    # The idle tasks of all CPUs have one id in a listing.
    return {tid: [tuple(call) for call in own if call[3] is not None] for tid, own in calls.items() if tid > 0}


def drawn_calls(server, tid, start, end, pixels):
    answer = server.ask("timeline", **{"from": start}, to=end, pixels=pixels, tracks=f"{tid}:0:9999")
    rows = answer["tracks"][str(tid)]["rows"]
    whole = [(bar, depth) for depth, row in enumerate(rows) for bar in row
             if "call" in bar and not {"opening", "closing"} & set(bar["call"])]
    whole.sort(key=lambda pair: (pair[0]["call"]["start"], pair[0]["call"]["first"], pair[1]))
    names = answer["functions"]
    return answer, [(bar["call"]["start"], depth, names[str(bar["function"])]["name"], bar["call"]["duration_ns"])
                    for bar, depth in whole]


class Calls(unittest.TestCase):
    def check_windows(self, *flags):
        chance = random.Random(1)
        with serving("ptscope", "view", "--no-open", *flags) as server:
            status = server.complete_status()
            listed = listed_calls(flags, int(Decimal(status["origin"]) * 10**9))
            self.assertGreater(sum(map(len, listed.values())), 1000)
            for tid in chance.choices(list(listed), [len(calls) ** 0.5 for calls in listed.values()], k=15):
                calls = listed[tid]
                first = chance.randrange(len(calls))
                start, end = calls[first][0], calls[min(first + chance.choice([0, 30, 3000]), len(calls) - 1)][0] + 1
                _, drawn = drawn_calls(server, tid, start - 1, end + status["resolution_ns"] + 1, 4 * 10**9)
                self.assertEqual([call for call in drawn if start <= call[0] < end],
                                 [call for call in calls if start <= call[0] < end], (tid, start, end))

                # At any zoom, each bar is a true call, no wide call lacks one, and each call's time has some bar.
                end = start + (status["extent"][1] - start) * 10 ** chance.uniform(-3, 0)
                answer, drawn = drawn_calls(server, tid, start, end, 500)
                self.assertEqual(Counter(drawn) - Counter(calls), Counter())
                least = 2 * answer["column"] + status["resolution_ns"]
                wide = [call for call in calls if call[3] > least and start < call[0] < end - least]
                self.assertEqual(Counter(wide) - Counter(drawn), Counter())
                columns = [column for column, _ in answer["tracks"][str(tid)]["density"]]
                for time in {call[0] for call in calls[first:first + 2000] if start + least < call[0] < end - least}:
                    self.assertTrue(any(abs(time - column) <= least for column in columns), (tid, time))

    def test_random_windows_have_the_calls_of_a_listing(self):
        self.check_windows()

    def test_a_selection_has_them_too(self):
        for flags in [["--hide=*e*"], ["--space=user"], ["--under=main"]]:
            with self.subTest(flags):
                self.check_windows(*flags)

    def test_the_tracks_have_each_call_of_the_report_and_the_table_is_its_own(self):
        report = json.loads(ptscope("report", "--json"))
        with serving("ptscope", "view", "--no-open") as server:
            tracks = [track for process in server.complete_status()["processes"] for track in process["tracks"]]
            calls = sum(each["calls"] for each in report["functions"])
            self.assertEqual(sum(track["calls"] for track in tracks), calls)
            table, printed = server.ask("table", sort="instructions", rows=50), ptscope("report", "--top=50")
            self.assertIn(table["heading"], printed)
            for row in table["rows"]:
                self.assertIn("".join(row["cells"]).replace(" ", ""), printed.replace(" ", ""))

    def test_a_wait_names_the_thread_that_ends_it(self):
        with serving("ptscope", "view", "--no-open") as server:
            status = server.complete_status()
            ids = {track["name"].split()[0]: track["id"] for each in status["processes"] for track in each["tracks"]}
            answer, _ = drawn_calls(server, ids["holder"], *status["extent"], 1000)
            longest = max(answer["tracks"][str(ids["holder"])]["waits"], key=lambda wait: wait["to"] - wait["from"])
            self.assertEqual(longest["waker"], ids["shipper"])
            self.assertTrue(longest["from"] < longest["woken"] <= longest["to"], longest)

    def test_a_thread_is_listed_the_same_without_the_others(self):
        listed = listed_calls([], 0)
        for tid in listed:
            self.assertEqual(listed_calls([f"--tid={tid}"], 0), {tid: listed[tid]})

    def test_two_threads_with_one_id_keep_their_own_counts(self):
        with serving("ptscope", "view", "--no-open") as server:
            call = {"start": 0}
            # Two instructions a round, and the return.
            for expected in [2001, 15]:
                call = server.ask("step", name="job", is_forward="true", **call)
                self.assertEqual((call["track"], server.ask("code", **call)["total"]), (1000, expected))
                self.assertEqual(server.ask("call", **call)["stack"][1]["function"]["name"], "main")

    def test_the_counts_of_a_call_add_up_to_its_instructions_without_those_of_its_callees(self):
        chance, checked = random.Random(2), 0
        with serving("ptscope", "view", "--no-open") as server:
            status = server.complete_status()
            for _ in range(20):
                name = chance.choice([row["name"] for row in server.ask("search", text="") if row["calls"] > 1])
                call = server.ask("step", name=name, is_forward="true", start=status["extent"][0] - 1)
                answer = server.ask("call", **call)
                facts = answer["stack"][0]["call"]
                rows = f"{call['track']}:{call['depth'] + 1}:9999"
                span = {"from": answer["from"], "to": answer["to"]}
                window = server.ask("timeline", **span, pixels=4 * 10**9, tracks=rows)
                callees, *deeper = window["tracks"][str(call["track"])]["rows"] or [[]]
                bars = [bar for row in [callees, *deeper] for bar in row]
                names = {window["functions"].get(str(bar["function"]), {}).get("name") for bar in bars}
                if window["is_by_instruction"] and name not in names:
                    inner = [bar["call"] for bar in callees if "call" in bar]
                    own = facts["instructions"] - sum(each["instructions"] for each in inner
                                                      if 0 <= each["first"] - facts["first"] < facts["instructions"])
                    self.assertEqual(server.ask("code", **call)["total"], own, (name, call))
                    checked += 1
        self.assertGreater(checked, 5)
