//! The live screen, in a real terminal.

use std::time::Duration;

use crate::support::Scratch;

/// A tmux server of this test's own.
struct Terminal(Scratch);

impl Terminal {
    fn tmux(&self, arguments: &str) -> String {
        self.0.sh(&format!("tmux -S socket -f /dev/null {arguments}")).succeeded().stdout
    }

    fn wait_for(&self, text: &str) -> String {
        for _ in 0..1200 {
            let screen = self.tmux("capture-pane -p");
            if screen.contains(text) {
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

#[test]
fn the_screen_shows_the_hot_function_and_gives_the_terminal_back() {
    let Some(scratch) = Scratch::with(&["tmux"]) else { return };
    scratch.build("phases", "phases.c", "-static");
    let terminal = Terminal(scratch);
    let script = "stty -g >before; ptscope live --software -- ./phases; status=$?; stty -g >after; echo status $status; sleep 200";
    terminal.tmux(&format!("new-session -d -x 80 -y 40 sh -c '{script}'"));
    let screen = terminal.wait_for("first_phase  (phases)");
    assert!(screen.starts_with("ptscope live: ./phases\nsource: software"), "{screen}");
    assert!(!screen.contains("ready"), "{screen}");

    terminal.tmux("send-keys q");
    let after = terminal.wait_for("status 0");
    assert!(after.contains("ready\nwhole run: ./phases") && after.contains("first_phase"), "{after}");
    assert_eq!(terminal.0.read("after"), terminal.0.read("before"));
}
