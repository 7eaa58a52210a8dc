//! What the live screen shows, and what each key does to that.

use std::cmp::Reverse;
use std::time::Duration;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};

use crate::analysis::{Annotation, Latency, Relatives};
use crate::profile::{FunctionTotals, Report};
use crate::stream::Source;
use crate::units::Nanos;

pub(super) const KEYS: [(&str, &str); 16] = [
    ("Up Down", "select a row, or scroll; also k j, PgUp PgDn, Home End"),
    ("Tab", "switch between functions, threads and objects"),
    ("s", "sort by instructions, calls, self time or total time"),
    ("/", "search; Enter keeps the filter, and Esc clears it"),
    ("Enter", "callers, callees and hot instructions of the selected function"),
    ("l", "watch the selected function's latency histogram"),
    ("e", "explain its slowest call in the last stretch"),
    ("i", "show inlined functions, and back; it takes debug information"),
    ("c", "show the whole run instead of the last interval, and back"),
    ("f", "freeze the screen while tracing goes on, and thaw it; also Space"),
    ("w", "write the last stretch as a recording"),
    ("o", "show the command's output, all of which is printed at the end"),
    ("g", "list the gaps and warnings, with remedies"),
    ("?", "this help"),
    ("Esc", "go back"),
    ("q", "quit; also Ctrl-C"),
];

/// What was decoded in one interval, or in several that could not be shown in time.
#[derive(Debug)]
pub struct Interval {
    pub report: Report,
    /// The same with its inlined functions, if they were counted in all of it.
    pub inlined: Option<Report>,
    /// How many intervals it stands for.
    pub count: u32,
    /// In a replay, when it ended in the recording. The last has no end.
    pub end: Option<Nanos>,
    /// The watched function's, since watching began.
    pub latencies: Vec<Latency>,
    /// The share of one CPU that ptscope itself took.
    pub own_load: Option<f64>,
}

/// One function in the last stretch.
#[derive(Debug)]
pub struct Details {
    pub relatives: Relatives,
    pub annotation: Option<Annotation>,
}

/// What a key asks for beyond the screen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    Redraw,
    Quit,
    /// Inlined functions are to be counted from now on.
    Inline,
    Inspect(String),
    Watch(Option<String>),
    Explain(String),
    Save,
}

/// How far the work on a function's details has come.
#[derive(Debug)]
pub enum Inspected {
    Partly { percent: u8 },
    Done(Details),
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Grouping {
    Functions,
    Threads,
    Objects,
}

#[derive(Debug)]
pub(super) enum Page {
    Table,
    Details(String, Inspected),
    Latency(String),
    /// It has no lines until the last stretch has been decoded.
    Explanation(String, Vec<String>),
    Output,
    Gaps,
    Help,
}

pub(super) const ORDERS: [&str; 4] = ["instructions", "calls", "self time", "total time"];

#[derive(Debug)]
pub struct State {
    pub(super) title: String,
    pub(super) interval: Duration,
    pub(super) latest: Option<Interval>,
    pub whole: Report,
    /// The sum of the intervals in which inlined functions were counted.
    whole_inlined: Report,
    /// Both of those as they were when the screen was frozen.
    pub(super) frozen: Option<(Report, Report)>,
    pub shows_inlined: bool,
    pub(super) shows_whole: bool,
    pub(super) page: Page,
    pub(super) grouping: Grouping,
    pub(super) order: usize,
    pub(super) filter: String,
    pub(super) is_typing: bool,
    /// The selected row of the table, and the first line shown of any other page.
    pub(super) row: usize,
    pub(super) scroll: usize,
    /// What came of the last action.
    pub message: String,
    /// The end of the command's output.
    pub output: Vec<String>,
}

impl State {
    pub fn new(title: String, source: Source, interval: Duration) -> State {
        State {
            title,
            interval,
            latest: None,
            whole: Report::empty(source),
            whole_inlined: Report::empty(source),
            frozen: None,
            shows_inlined: false,
            shows_whole: false,
            page: Page::Table,
            grouping: Grouping::Functions,
            order: 0,
            filter: String::new(),
            is_typing: false,
            row: 0,
            scroll: 0,
            message: String::new(),
            output: Vec::new(),
        }
    }

    /// In a replay, up to when the recording has been shown; `None` once that is all of it.
    pub fn shown_until(&self) -> Option<Nanos> {
        self.latest.as_ref()?.end
    }

    pub fn add(&mut self, interval: Interval) {
        self.whole.absorb(&interval.report);
        interval.inlined.iter().for_each(|inlined| self.whole_inlined.absorb(inlined));
        if self.frozen.is_none() {
            self.latest = Some(interval);
        }
    }

    pub fn set_details(&mut self, name: &str, inspected: Inspected) {
        if let Page::Details(wanted, slot) = &mut self.page
            && wanted == name
        {
            *slot = inspected;
        }
    }

    pub fn set_explanation(&mut self, name: &str, lines: Vec<String>) {
        if let Page::Explanation(wanted, slot) = &mut self.page
            && wanted == name
        {
            *slot = lines;
        }
    }

    /// Whether the user is looking at something that the end of tracing should not take away.
    pub fn is_being_read(&self) -> bool {
        self.frozen.is_some() || !matches!(self.page, Page::Table)
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.is_some()
    }

    pub fn shows_output(&self) -> bool {
        matches!(self.page, Page::Output)
    }

    pub(super) fn report(&self) -> &Report {
        let (plain, inlined) = self.reports();
        inlined.filter(|_| self.shows_inlined).unwrap_or(plain)
    }

    /// Those of the span that is shown: without inlined functions, and with them if they were counted there.
    pub(super) fn reports(&self) -> (&Report, Option<&Report>) {
        match (&self.latest, &self.frozen) {
            (Some(latest), _) if !self.shows_whole => (&latest.report, latest.inlined.as_ref()),
            (_, Some((whole, inlined))) => (whole, Some(inlined)),
            _ => (&self.whole, Some(&self.whole_inlined)),
        }
    }

    /// The whole run. It has its inlined functions only if they were counted in all of it.
    pub fn closing_report(&self) -> &Report {
        let is_whole = self.whole_inlined.totals.instructions == self.whole.totals.instructions;
        if self.shows_inlined && is_whole { &self.whole_inlined } else { &self.whole }
    }

    pub(super) fn is_found(&self, text: &str) -> bool {
        self.filter.is_empty() || text.to_lowercase().contains(&self.filter.to_lowercase())
    }

    /// Those of `all` that the filter lets through, in the chosen order.
    pub(super) fn arrange<'a>(&self, all: &'a [FunctionTotals]) -> Vec<&'a FunctionTotals> {
        let mut rows: Vec<&FunctionTotals> = all.iter().filter(|row| self.is_found(&row.name)).collect();
        let key = |row: &FunctionTotals| {
            [
                row.instructions,
                row.calls.unwrap_or(0),
                row.self_ns.unwrap_or_default().0,
                row.total_ns.unwrap_or_default().0,
            ][self.order]
        };
        rows.sort_by_key(|row| Reverse(key(row)));
        rows
    }

    fn selected(&self) -> Option<String> {
        match &self.page {
            Page::Details(name, _) | Page::Latency(name) | Page::Explanation(name, _) => Some(name.clone()),
            Page::Table if self.grouping == Grouping::Functions => self
                .arrange(&self.report().functions)
                .get(self.row)
                .filter(|row| !row.is_inlined())
                .map(|row| row.name.clone()),
            _ => None,
        }
    }

    pub(super) fn press(&mut self, key: KeyEvent) -> Action {
        const PAGE: usize = 15;
        self.message.clear();
        let position = if matches!(self.page, Page::Table) { &mut self.row } else { &mut self.scroll };
        match key.code {
            KeyCode::Char('c') if key.modifiers == KeyModifiers::CONTROL => return Action::Quit,
            KeyCode::Char(character) if self.is_typing => self.filter.push(character),
            KeyCode::Backspace if self.is_typing => {
                self.filter.pop();
            }
            KeyCode::Enter if self.is_typing => self.is_typing = false,
            KeyCode::Up | KeyCode::Char('k') => *position = position.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => *position = position.saturating_add(1),
            KeyCode::PageUp => *position = position.saturating_sub(PAGE),
            KeyCode::PageDown => *position = position.saturating_add(PAGE),
            KeyCode::Home => *position = 0,
            KeyCode::End => *position = usize::MAX,
            KeyCode::Esc if matches!(self.page, Page::Table) => {
                self.filter.clear();
                self.is_typing = false;
            }
            KeyCode::Esc => return self.turn_to(Page::Table),
            KeyCode::Char('q') => return Action::Quit,
            KeyCode::Char('w') => return Action::Save,
            KeyCode::Char('/') => {
                self.filter.clear();
                self.is_typing = true;
                self.row = 0;
                return self.turn_to(Page::Table);
            }
            KeyCode::Tab => {
                const NEXT: [Grouping; 3] = [Grouping::Threads, Grouping::Objects, Grouping::Functions];
                self.grouping = NEXT[self.grouping as usize];
                self.row = 0;
                return self.turn_to(Page::Table);
            }
            KeyCode::Char('s') => self.order = (self.order + 1) % ORDERS.len(),
            KeyCode::Char('c') => self.shows_whole ^= true,
            KeyCode::Char('f' | ' ') => {
                self.frozen = self.frozen.is_none().then(|| (self.whole.clone(), self.whole_inlined.clone()))
            }
            KeyCode::Char('i') => {
                self.shows_inlined ^= true;
                return Action::Inline;
            }
            KeyCode::Enter | KeyCode::Char('l' | 'e') => match self.selected() {
                Some(name) if key.code == KeyCode::Enter => {
                    return self.turn_to(Page::Details(name, Inspected::Partly { percent: 0 }));
                }
                Some(name) if key.code == KeyCode::Char('e') => {
                    return self.turn_to(Page::Explanation(name, Vec::new()));
                }
                Some(name) => return self.turn_to(Page::Latency(name)),
                None => self.message = "select a function first, and one that is not inlined".into(),
            },
            KeyCode::Char('o') => return self.turn_to(Page::Output),
            KeyCode::Char('g') => return self.turn_to(Page::Gaps),
            KeyCode::Char('?' | 'h') => {
                return self.turn_to(if matches!(self.page, Page::Help) { Page::Table } else { Page::Help });
            }
            _ => {}
        }
        Action::Redraw
    }

    fn turn_to(&mut self, page: Page) -> Action {
        self.scroll = if matches!(page, Page::Output) { usize::MAX } else { 0 };
        self.page = page;
        if let Some(latest) = &mut self.latest {
            latest.latencies.clear();
        }
        match &self.page {
            Page::Details(name, _) => Action::Inspect(name.clone()),
            Page::Latency(name) => Action::Watch(Some(name.clone())),
            Page::Explanation(name, _) => Action::Explain(name.clone()),
            _ => Action::Watch(None),
        }
    }
}
