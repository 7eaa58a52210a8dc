//! The live screen: its hold on the terminal. `state` has what keys do, and `render` what is drawn.

mod render;
mod state;

use std::io;
use std::mem::ManuallyDrop;
use std::time::Duration;

use crossbeam::channel::{Receiver, bounded};
use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};
pub use state::{Action, Details, Inspected, Interval, State};

/// How soon the reader of keys notices that the screen has closed.
const LISTEN_PERIOD: Duration = Duration::from_millis(200);

/// Owns the terminal, and gives it back as it was when dropped.
pub struct Screen {
    /// Its own `drop` prints an error if the terminal has gone. That print panics, and would cut the recording short.
    terminal: ManuallyDrop<DefaultTerminal>,
    has_colour: bool,
    events: Receiver<io::Result<Option<Event>>>,
}

impl Screen {
    pub fn open() -> io::Result<Screen> {
        let terminal = ManuallyDrop::new(ratatui::try_init()?);
        let (sender, events) = bounded(0);
        // On a terminal that has been hung up, crossterm never returns, so nothing may wait for this thread.
        let next = || event::poll(LISTEN_PERIOD)?.then(event::read).transpose();
        std::thread::Builder::new().name("pt-keys".into()).spawn(move || while sender.send(next()).is_ok() {})?;
        Ok(Screen { terminal, events, has_colour: std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()) })
    }

    pub fn draw(&mut self, state: &mut State) -> io::Result<()> {
        self.terminal.draw(|frame| render::render(frame, state, self.has_colour)).map(drop)
    }

    /// Waits up to `timeout` for the user.
    pub fn poll(&mut self, timeout: Duration, state: &mut State) -> io::Result<Option<Action>> {
        let event = self.events.recv_timeout(timeout).unwrap_or(Ok(None))?;
        Ok(event.map(|event| if let Event::Key(key) = event { state.press(key) } else { Action::Redraw }))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone needs no restoring.
        let _ = ratatui::try_restore();
        let _ = self.terminal.show_cursor();
    }
}
