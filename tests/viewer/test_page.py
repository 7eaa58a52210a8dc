"""The page in Chromium. ptscope.data is of `told-apart crash`, built with -g from a copy of its source here."""

import os
import re
import unittest
from pathlib import Path

from benchmarks.page import chromium, serving, until
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

PATIENCE = 30
# The middle of the selected call's bar, by where the page itself has drawn it.
BAR = """
    const done = arguments[0];
    Promise.all([import("./state.js"), import("./tracks.js")]).then(([{ state }, { layout, STRIP, ROW }]) => {
        const lane = layout.lanes.find(({ id }) => id === state.call.track);
        done(lane.top + STRIP + (state.call.depth + 0.5) * ROW - state.scroll);
    });
"""
WINDOW = 'import("./timeline.js").then(({ currentWindow }) => arguments[0](currentWindow()))'


class Page(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.server = cls.enterClassContext(serving("ptscope", "view", "--no-open"))
        cls.browser = cls.enterClassContext(chromium())

    def setUp(self):
        self.open(self.server.url)

    def tearDown(self):
        self.assertEqual([entry for entry in self.browser.get_log("browser") if entry["source"] != "network"], [])

    def open(self, url):
        self.browser.get("about:blank")
        self.browser.get(url)

    def element(self, selector):
        return until(lambda: self.browser.find_elements(By.CSS_SELECTOR, selector))[0]

    def text(self, selector, wanted=""):
        script = "return document.querySelector(arguments[0])?.innerText ?? ''"
        return until(lambda: wanted in (text := self.browser.execute_script(script, selector)) and text, PATIENCE)

    def press(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def press_button(self, text):
        until(lambda: [each for each in self.browser.find_elements(By.XPATH, f"//button[contains(., '{text}')]")
                       if each.is_displayed()])[0].click()

    def settled(self):
        until(lambda: self.element("#plot").get_attribute("aria-busy") == "false")

    def chosen(self, key):
        script = 'import("./state.js").then(({ state }) => arguments[1](state[arguments[0]]))'
        return self.browser.execute_async_script(script, key)

    def go(self, action):
        """Does what leads to another call, and waits until that is drawn."""
        before = self.chosen("call")
        action()
        until(lambda: self.chosen("call") != before, patience=PATIENCE)
        self.settled()

    def at(self, x, y):
        """The pointer at a share of the plot's width, and so many pixels from its top."""
        plot = self.element("#plot")
        return ActionChains(self.browser).move_to_element_with_offset(
            plot, int((x - 0.5) * plot.size["width"]), int(y - plot.size["height"] / 2))

    def find(self, name):
        self.press("/", name, Keys.ENTER)
        return self.text("#durations", f"{name}: ")

    def test_it_opens_on_the_table_and_the_flame_graph_of_the_whole_run(self):
        # 400 calls from the requests, and 1,000 from each of 4,000 calls of `busy`.
        self.assertRegex(self.text("#table", "odd"), r"\t4,000,400\t.*\todd ")
        self.assertIn("busy", self.text("#stacks", "main"))
        self.text("#heading", "CRASH: SIGSEGV")

    def test_stepping_through_the_calls_of_a_function_shows_the_counts_of_each(self):
        self.assertIn("request: 40 calls", self.find("request"))
        for _ in range(6):
            self.go(lambda: self.press("n"))
        self.go(lambda: self.press("p"))
        self.element("#call-tab").click()
        # The fifth request has five rounds, two of which call `odd`.
        self.assertRegex(self.text("#disassembly", "<odd>"), r"(?m)^2\t\t.*call.*<odd>")
        self.assertRegex(self.text("#disassembly"), r"(?m)^5\t[23]\t.*\tj")
        self.assertRegex(self.text("#source"), r"(?m)^\d+\t19\t\s+odd\(\); /\* <b>for odd rounds</b> \*/")
        self.assertEqual(self.text("#facts ol").splitlines()[:4:2], ["request", "main"])

    def test_the_wheel_zooms_from_the_whole_run_to_a_call_of_a_few_instructions(self):
        self.find("odd")
        self.go(lambda: self.press("n"))
        y, (start, end), call = self.browser.execute_async_script(BAR), self.chosen("window"), self.chosen("call")
        self.press(Keys.ESCAPE, "0")
        self.settled()
        plot = self.element("#plot").rect
        for _ in range(200):
            first, last = self.browser.execute_async_script(WINDOW)
            x = ((start + end) / 2 - first) / (last - first)
            if last - first < 20 * (end - start):
                break
            self.browser.execute_cdp_cmd("Input.dispatchMouseEvent", {
                "type": "mouseWheel", "deltaX": 0, "deltaY": -240,
                "x": plot["x"] + x * plot["width"], "y": plot["y"] + y})
        self.settled()
        self.at(x, y).click().perform()
        # objdump: a load, an addition, a store and the return.
        self.assertRegex(self.text("#facts", "callees included"), r"(?s)^odd\n.*instructions\s+4, callees")
        self.assertEqual(self.chosen("call"), call)

    def test_the_slowest_call_is_explained_and_its_wait_is_drawn(self):
        self.find("request")
        self.assertRegex(self.text("#explanation", "typical"), r"blocked .* in \w*futex")
        self.go(lambda: self.press_button("Go to the slowest"))
        slowest, y = self.chosen("call"), self.browser.execute_async_script(BAR)
        self.at(0.5, y).perform()
        self.text("#tooltip", "Off the CPU for")
        self.go(lambda: self.press("n"))
        self.go(lambda: self.element("#histogram tr:last-child").click())
        self.assertEqual(self.chosen("call"), slowest)
        self.element("#call-tab").click()
        self.assertRegex(self.text("#disassembly", "<odd>"), r"(?m)^15\t\t.*call.*<odd>")
        self.press("m")
        until(lambda: re.search(r"\t1\t.*\trequest ", self.text("#table")), PATIENCE)

    def test_the_crash_leads_to_its_call_and_a_url_and_back_restore_the_view(self):
        self.go(lambda: self.press_button("Go to the crash"))
        self.assertRegex(self.text("#facts", "Stack"), r"(?s)^last\n.*its end was not seen")
        window = self.chosen("window")
        self.open(self.browser.current_url)
        self.text("#facts", "last")
        self.assertEqual(self.chosen("window"), window)
        self.settled()
        self.press("s", "a")
        until(lambda: self.chosen("window") != window)
        self.browser.back()
        until(lambda: self.chosen("window") == window)

    def test_a_drag_on_the_ruler_selects_a_span(self):
        whole = self.text("#heading summary", "instructions")
        self.settled()
        ActionChains(self.browser).drag_and_drop_by_offset(self.element("#ruler"), 100, 0).perform()
        self.text("#heading", "A span of")
        counts = [int(text.split()[0].replace(",", "")) for text in [self.text("#heading summary"), whole]]
        self.assertTrue(0 < counts[0] < counts[1], counts)

    def test_tracks_close_and_keys_and_the_theme_are_at_hand(self):
        self.settled()
        track = self.element("#labels .track")
        self.assertGreater(track.size["height"], 60)
        self.element("#labels .track button").click()
        until(lambda: self.browser.execute_script("return document.querySelector('#labels .track').offsetHeight == 20"))
        light = self.element("body").value_of_css_property("background-color")
        self.press("t")
        self.assertNotEqual(self.element("body").value_of_css_property("background-color"), light)
        self.press("t", "?")
        self.assertTrue(self.element("#keys").is_displayed())

    def test_names_stay_text(self):
        self.assertIn("<img src=x>: 1 call", self.find("<img src=x>"))
        self.go(lambda: self.press("n"))
        self.element("#call-tab").click()
        self.text("#facts", "<img src=x>")
        self.assertEqual(len(self.browser.find_elements(By.TAG_NAME, "img")), 1)

    def test_source_that_is_newer_or_missing_is_called_that(self):
        source = Path("told-apart.c")
        self.go(lambda: self.press_button("Go to the crash"))
        self.assertNotIn("newer", self.text("#source", "*nowhere = 1"))
        written = source.stat().st_mtime
        self.addCleanup(os.utime, source, (written, written))
        os.utime(source, (written + 60, written + 60))
        self.browser.refresh()
        self.text("#source", "newer than the build")
        self.addCleanup(source.rename("gone.c").rename, source)
        self.browser.refresh()
        self.assertIn("mov", self.text("#code", "This file was not found"))

    def test_an_empty_or_damaged_recording_and_a_lost_server_get_a_message(self):
        with serving("ptscope", "view", "--no-open", "--tid=999999") as server:
            self.open(server.url)
            self.text("#problem", "Nothing was decoded")
        until(lambda: self.element("#lost").is_displayed())
        with serving("ptscope", "view", "--no-open", "-i", "cut.data") as server:
            self.open(server.url)
            self.assertTrue(re.search(r"corrupt: .*\n\s+remedy: ", self.text("#heading", "corrupt")))
