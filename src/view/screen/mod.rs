//! The live screen: its hold on the terminal. `state` has what keys do, and `render` what is drawn.

mod render;
mod state;

use std::io;
use std::time::Duration;

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event};

pub use state::{Action, Details, Interval, State};

/// Owns the terminal, and gives it back as it was when dropped.
pub struct Screen {
    terminal: DefaultTerminal,
    has_colour: bool,
}

impl Screen {
    pub fn open() -> io::Result<Screen> {
        Ok(Screen {
            terminal: ratatui::try_init()?,
            has_colour: std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty()),
        })
    }

    pub fn draw(&mut self, state: &mut State) -> io::Result<()> {
        self.terminal.draw(|frame| render::render(frame, state, self.has_colour)).map(drop)
    }

    /// Waits up to `timeout` for the user.
    pub fn poll(&mut self, timeout: Duration, state: &mut State) -> io::Result<Option<Action>> {
        if !event::poll(timeout)? {
            return Ok(None);
        }
        Ok(Some(if let Event::Key(key) = event::read()? { state.press(key) } else { Action::Redraw }))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone needs no restoring.
        let _ = ratatui::try_restore();
    }
}
