//! The live screen.

use std::io;
use std::time::Duration;

use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::Paragraph;
use ratatui::{DefaultTerminal, Frame};

use super::source_label;
use super::table::{function_lines, gap_line, totals_line};
use crate::profile::Report;
use crate::stream::Gap;

const MAX_GAP_LINES: usize = 3;

/// Owns the terminal, and gives it back as it was when dropped.
pub struct Screen {
    terminal: DefaultTerminal,
    title: String,
    interval: Duration,
}

impl Screen {
    pub fn open(title: String, interval: Duration) -> io::Result<Screen> {
        Ok(Screen { terminal: ratatui::try_init()?, title, interval })
    }

    /// `is_first` is set until there is an interval to show.
    pub fn draw(&mut self, report: &Report, is_first: bool) -> io::Result<()> {
        let (title, interval) = (&self.title, humantime::format_duration(self.interval));
        let status = if is_first {
            format!("waiting for the first {interval}")
        } else {
            format!("last {interval}: {}", totals_line(report))
        };
        self.terminal.draw(|frame| render(frame, title, &status, report)).map(drop)
    }

    /// Waits up to `timeout` for the user. A key or a new size calls for a redraw.
    pub fn poll(&mut self, timeout: Duration) -> io::Result<Option<Input>> {
        if !event::poll(timeout)? {
            return Ok(None);
        }
        Ok(Some(match event::read()? {
            Event::Key(KeyEvent { code: KeyCode::Char('q') | KeyCode::Esc, .. })
            | Event::Key(KeyEvent { code: KeyCode::Char('c'), modifiers: KeyModifiers::CONTROL, .. }) => Input::Quit,
            _ => Input::Other,
        }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    Quit,
    Other,
}

impl Drop for Screen {
    fn drop(&mut self) {
        // A terminal that has gone needs no restoring.
        let _ = ratatui::try_restore();
    }
}

fn render(frame: &mut Frame<'_>, title: &str, status: &str, report: &Report) {
    let mut header = vec![
        Line::styled(format!("ptscope live: {title}"), Style::new().bold()),
        Line::raw(format!("source: {}", source_label(report.source))),
        Line::raw(status),
    ];
    // A pause is the same on every CPU, and comes first.
    let mut gaps: Vec<&Gap> = report.gaps.iter().collect();
    gaps.sort_by_key(|gap| (gap.cause, &gap.detail));
    gaps.dedup_by_key(|gap| &gap.detail);
    header
        .extend(gaps.iter().take(MAX_GAP_LINES).map(|gap| Line::styled(gap_line(gap), Style::new().fg(Color::Yellow))));
    let rows = [
        Constraint::Length(header.len() as u16 + 1),
        Constraint::Length(1),
        Constraint::Fill(1),
        Constraint::Length(1),
    ];
    let [top, heading, table, footer] = Layout::vertical(rows).areas(frame.area());

    let mut lines = function_lines(report, table.height.into()).into_iter().map(Line::raw);
    frame.render_widget(Paragraph::new(header), top);
    frame.render_widget(Paragraph::new(lines.next().unwrap_or_default()).style(Style::new().reversed()), heading);
    frame.render_widget(Paragraph::new(lines.collect::<Vec<_>>()), table);
    frame.render_widget(Line::styled("q quit", Style::new().dim()), footer);
}
