//! The live screen, in a real terminal.

use std::time::Duration;

use crate::support::Scratch;

/// A tmux server of this test's own.
struct Terminal(Scratch);

impl Terminal {
    fn tmux(&self, arguments: &str) -> String {
        self.0.sh(&format!("tmux -S socket -f /dev/null {arguments}")).succeeded().stdout
    }

    /// Runs `command` on 80 by 24, with the terminal's settings kept from before and after.
    fn start(scratch: Scratch, command: &str) -> Terminal {
        let terminal = Terminal(scratch);
        let script = format!("stty -g >before; {command}; status=$?; stty -g >after; echo status $status; sleep 200");
        terminal.tmux(&format!("new-session -d -x 80 -y 24 sh -c '{script}'"));
        terminal
    }

    fn press(&self, keys: &str, expected: &str) -> String {
        self.tmux(&format!("send-keys {keys}"));
        self.wait_for(expected)
    }

    /// Waits for the end, and returns all that the terminal has shown.
    fn ended(&self, status: i32) -> String {
        self.wait_for(&format!("status {status}"));
        assert_eq!(self.0.read("after"), self.0.read("before"));
        assert_eq!(self.tmux("display -p '#{alternate_on} #{cursor_flag}'"), "0 1\n");
        self.tmux("capture-pane -p -S -")
    }

    fn wait_for(&self, text: &str) -> String {
        self.wait_until(text, |screen| screen.contains(text))
    }

    fn wait_until(&self, text: &str, holds: impl Fn(&str) -> bool) -> String {
        for _ in 0..600 {
            let screen = self.tmux("capture-pane -p");
            if holds(&screen) {
                return screen;
            }
            std::thread::sleep(Duration::from_millis(100));
        }
        panic!("{text:?} never appeared in:\n{}", self.tmux("capture-pane -p"));
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        self.0.sh("tmux -S socket kill-server");
    }
}

fn selected(screen: &str) -> &str {
    screen.lines().find(|line| line.starts_with('>')).unwrap_or_default()
}

#[test]
fn each_key_does_what_the_help_says() {
    let Some(scratch) = Scratch::with(&["tmux"]) else { return };
    scratch.build("server", "server.c", "-static");
    let terminal =
        Terminal::start(scratch, "ptscope live --software -- sh -c \"echo greetings; exec ./server 99999999\"");
    let screen = terminal.wait_for("work  (server)");
    assert!(
        screen.starts_with("ptscope live: sh -c echo")
            && screen.contains("\nsource: software")
            && screen.contains("B/s, 100.0% decoded"),
        "{screen}"
    );
    assert!(!screen.contains("\ngreetings"), "{screen}");
    terminal.press("?", "freeze the screen");
    terminal.press("o", "\ngreetings");
    terminal.press("g", "no gaps");
    terminal.press("Tab", "tid  thread");
    terminal.press("Tab", "total  object");
    terminal.press("Tab c", "whole run:");
    terminal.press("s s s", "sort: total time");
    terminal.press("s", "sort: instructions");
    terminal.wait_until("`work` on top", |screen| selected(screen).ends_with("work  (server)"));
    assert!(!terminal.press("/ HANDLEx BSpace Enter", "search: HANDLE  Esc").contains("work"));
    terminal.wait_until("`handle` on top", |screen| selected(screen).ends_with("handle  (server)"));
    let details = terminal.press("Enter", "address  instruction");
    assert!(
        details.contains("caller\n100.0%") && details.contains("  serve\n") && details.contains("  work\n"),
        "{details}"
    );
    assert!(terminal.press("l", "off the CPU").contains('#'));
    assert!(terminal.press("e", "this is the last stretch").contains("slowest"));
    terminal.press("Escape", "search: HANDLE");
    terminal.press("Escape", "work  (server)");

    let frozen = terminal.press("f", "FROZEN");
    // Longer than an interval, whose end a frozen screen must not show.
    std::thread::sleep(Duration::from_millis(1200));
    assert_eq!(terminal.tmux("capture-pane -p"), frozen);
    assert_ne!(
        selected(&terminal.press("Down s", "sort: calls")),
        selected(&terminal.press("Up s s s", "sort: instructions"))
    );
    assert!(!terminal.press("f w", "to ptscope-live-1.data").contains("FROZEN"));
    assert!(terminal.0.report("-i ptscope-live-1.data").of("handle", "calls") > 0);
    terminal.tmux("resize-window -x 30 -y 6");
    terminal.press("c", "\nq quit  ? help  Tab view");
    terminal.tmux("resize-window -x 80 -y 24");
    terminal.press("q", "status");
    let shown = terminal.ended(0);
    assert!(shown.contains("greetings\nwhole run: sh -c"), "{shown}");
}

#[test]
fn a_frozen_replay_shows_details_and_saves_the_stretch_that_is_on_the_screen() {
    let Some(scratch) = Scratch::with(&["tmux"]) else { return };
    scratch.build("server", "server.c", "-static").sh("ptscope record --software -- ./server 500").succeeded();
    // So many intervals that the replay cannot end before it is frozen.
    let terminal = Terminal::start(scratch, "ptscope live -i ptscope.data --interval 1ms");
    terminal.wait_for("ptscope live");
    terminal.press("c", "whole run:");
    terminal.wait_for("work  (server)");
    terminal.press("/ handle Enter", "search: handle  Esc");
    // On Intel's processors, libc's `handle_intel` leads at first.
    terminal.wait_until("`handle` on top", |screen| selected(screen).ends_with("handle  (server)"));
    terminal.press("f", "FROZEN");
    let details = terminal.press("Enter", "address  instruction");
    assert!(details.contains("FROZEN") && details.contains("  serve\n") && details.contains("  work\n"), "{details}");
    assert!(terminal.press("w", "to ptscope-live-1.data").contains("FROZEN"));
    assert!(terminal.0.report("-i ptscope-live-1.data").of("handle", "calls") > 0);
    terminal.press("q", "status");
    terminal.ended(0);
}

#[test]
fn colour_heeds_no_color_and_a_signal_gives_the_terminal_back() {
    for (setting, has_colour) in [("", true), ("NO_COLOR=1", false)] {
        let Some(scratch) = Scratch::with(&["tmux"]) else { return };
        scratch.build("cut", "loop.S", "-DROUNDS=1").sh("truncate -s -100 cut").succeeded();
        let command = "ptscope live --software -- sh -c \"echo \\$PPID >pid; ./cut; exec sleep 100\"";
        let terminal = Terminal::start(scratch, &format!("{setting} {command}"));
        terminal.wait_for("warning: ");
        let screen = terminal.tmux("capture-pane -pe");
        assert_eq!(["\x1b[33m", "\x1b[38;"].iter().any(|colour| screen.contains(colour)), has_colour, "{screen}");
        terminal.0.sh("kill $(cat pid)").succeeded();
        terminal.ended(128 + 15);
    }
}

#[test]
fn closing_the_terminal_ends_the_view_and_completes_the_recording() {
    // Where the hang-up is ignored, a write to the terminal is the first to fail.
    for before in ["true", "trap \"\" HUP"] {
        let Some(scratch) = Scratch::with(&["tmux"]) else { return };
        let live = "ptscope live --software -o kept -- sh -c \"echo \\$PPID >pid; while :; do :; done\"";
        let terminal = Terminal::start(scratch, &format!("{before}; exec {live}"));
        terminal.wait_for("ptscope live");
        terminal.0.sh("until [ -s pid ]; do sleep 0.1; done; tmux -S socket kill-server").succeeded();
        terminal
            .0
            .sh("timeout 60 sh -c 'while ps -o stat= -p $(cat pid) | grep -qv Z; do sleep 0.1; done'")
            .succeeded();
        assert!(terminal.0.report("-i kept").gaps("corrupt").is_empty(), "{before}");
    }
}

#[test]
#[ignore = "it takes over 20 s; scripts/check-kernels runs it"]
fn a_key_shows_inlined_functions() {
    let Some(scratch) = Scratch::with(&["tmux", "g++"]) else { return };
    scratch.build("templates", "templates.cc", "-g -static -DPOINTS=100000");
    let terminal = Terminal::start(scratch, "ptscope live --software -- ./templates");
    terminal.wait_for("main  (templates)");
    terminal.press("i", "istance::operator()");
    terminal.press("c", "since i was pressed");
    assert!(!terminal.press("i", "whole run").contains("istance::operator()"));
    terminal.press("q", "status");
}
