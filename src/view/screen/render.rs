//! Draws the live screen. Everything fits 80 columns and 24 rows.

use std::cmp::Reverse;

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use ratatui::widgets::{Paragraph, Wrap};
use unicode_width::UnicodeWidthStr;

use super::state::{Details, Grouping, Inspected, KEYS, ORDERS, Page, State};
use crate::profile::Report;
use crate::stream::Gap;
use crate::view::format::{bytes, counted, fit, percent};
use crate::view::table::{self, gap_line};
use crate::view::{annotation, latency, source_label};

/// Of the header, for pauses, other gaps and warnings.
const MAX_ALERT_ROWS: usize = 3;

pub fn render(frame: &mut Frame<'_>, state: &mut State, has_colour: bool) {
    let alerts = alerts(state);
    let alert_rows = alerts
        .iter()
        .map(|alert| alert.width().div_ceil(frame.area().width.max(1).into()))
        .sum::<usize>()
        .min(MAX_ALERT_ROWS);
    let rows =
        [Constraint::Length(4), Constraint::Length(alert_rows as u16), Constraint::Fill(1), Constraint::Length(1)];
    let [top, warnings, body, bottom] = Layout::vertical(rows).areas(frame.area());
    frame.render_widget(Paragraph::new(header(state)), top);
    let alarming = if has_colour { Style::new().fg(Color::Yellow) } else { Style::new().bold() };
    frame.render_widget(Paragraph::new(alerts.join("\n")).style(alarming).wrap(Wrap { trim: false }), warnings);
    match state.page {
        Page::Table => render_table(frame, state, body),
        _ => {
            let lines = page_lines(state, body.width.into());
            state.scroll = state.scroll.min(lines.len().saturating_sub(body.height.into()));
            frame.render_widget(
                Paragraph::new(lines.into_iter().skip(state.scroll).map(Line::raw).collect::<Vec<_>>()),
                body,
            );
        }
    }
    frame.render_widget(footer(state), bottom);
}

fn header(state: &State) -> Vec<Line<'static>> {
    let report = state.report();
    let length = state.interval.saturating_mul(state.latest.as_ref().map_or(1, |latest| latest.count));
    let interval = humantime::format_duration(length);
    let status = match &state.latest {
        None => format!("waiting for the first {interval}"),
        Some(latest) => {
            let totals = latest.report.totals;
            let rate = bytes((totals.trace_bytes as f64 / length.as_secs_f64()) as u64);
            let load =
                latest.own_load.map_or(String::new(), |load| format!("; ptscope takes {:.0}% of a CPU", 100.0 * load));
            format!("trace {rate}/s, {} decoded{load}", percent(totals.decoded_bytes.max(1), totals.trace_bytes))
        }
    };
    let span = match state.shows_whole {
        true if report.totals.instructions != state.reports().0.totals.instructions => "since i was pressed".into(),
        true => "whole run".into(),
        false => format!("last {interval}"),
    };
    let instructions = counted(report.totals.instructions, "instruction");
    let threads = counted(report.threads.len() as u64, "thread");
    let frozen = if state.frozen.is_some() { "FROZEN  " } else { "" };
    vec![
        Line::styled(format!("ptscope live: {}", state.title), Style::new().bold()),
        Line::raw(format!("source: {}", source_label(report.source))),
        Line::raw(status),
        Line::raw(format!("{frozen}{span}: {instructions} in {threads}")),
    ]
}

/// A pause is the same on every CPU, and comes first.
fn alerts(state: &State) -> Vec<String> {
    let mut gaps: Vec<&Gap> = state.report().gaps.iter().collect();
    gaps.sort_by_key(|gap| (gap.cause, &gap.detail));
    gaps.dedup_by_key(|gap| &gap.detail);
    let warnings = state.whole.warnings.iter().map(|warning| format!("warning: {warning}"));
    gaps.into_iter().map(gap_line).chain(warnings).take(MAX_ALERT_ROWS).collect()
}

fn footer(state: &State) -> Line<'_> {
    match &state.page {
        _ if state.is_typing => Line::raw(format!("search: {}_", state.filter)),
        _ if !state.message.is_empty() => Line::styled(&state.message, Style::new().bold()),
        Page::Table if !state.filter.is_empty() => Line::raw(format!("search: {}  Esc clears  ? help", state.filter)),
        Page::Table if state.shows_inlined && state.reports().1.is_none() => {
            Line::raw("inlined functions will show from the next whole interval on  i back")
        }
        Page::Table if state.shows_inlined => {
            Line::styled("q quit  ? help  i back  ~ time is apportioned by instructions", Style::new().dim())
        }
        Page::Table => Line::styled(
            format!("q quit  ? help  Tab view  / search  Enter details  s sort: {}", ORDERS[state.order]),
            Style::new().dim(),
        ),
        _ => Line::styled("q quit  ? help  Esc back  Up Down scroll", Style::new().dim()),
    }
}

fn render_table(frame: &mut Frame<'_>, state: &mut State, area: Rect) {
    let report = state.report();
    let height = usize::from(area.height.saturating_sub(1)).max(1);
    let objects = if state.grouping == Grouping::Objects { report.objects() } else { Vec::new() };
    let threads: Vec<_> = report.threads.iter().filter(|thread| state.is_found(&thread.comm)).collect();
    let rows = state.arrange(if state.grouping == Grouping::Functions { &report.functions } else { &objects });
    let row =
        state.row.min(if state.grouping == Grouping::Threads { threads.len() } else { rows.len() }.saturating_sub(1));
    let first = row / height * height;
    let mut lines = match state.grouping {
        Grouping::Threads => table::thread_lines(report, threads.into_iter().skip(first).take(height)),
        Grouping::Functions => table::function_lines(report, rows.into_iter().skip(first).take(height), "function"),
        Grouping::Objects => table::function_lines(report, rows.into_iter().skip(first).take(height), "object"),
    };
    fit(&mut lines, usize::from(area.width).saturating_sub(1));
    state.row = row;
    let style = |(index, line): (usize, String)| match index {
        0 => Line::styled(format!(" {line:<0$}", area.width.into()), Style::new().reversed()),
        _ if first + index - 1 == row => Line::styled(format!(">{line}"), Style::new().bold()),
        _ => Line::raw(format!(" {line}")),
    };
    frame.render_widget(Paragraph::new(lines.into_iter().enumerate().map(style).collect::<Vec<_>>()), area);
}

fn page_lines(state: &State, width: usize) -> Vec<String> {
    let or_else = |lines: Vec<String>, text: String| if lines.is_empty() { vec![text] } else { lines };
    let names = state.whole.short_names();
    match &state.page {
        Page::Table | Page::Help => KEYS.iter().map(|(key, meaning)| format!("{key:>8}  {meaning}")).collect(),
        Page::Details(name, Inspected::Partly { percent }) => {
            vec![format!("decoding the last stretch for {}: {percent}%; Esc stops", names.of(name))]
        }
        Page::Details(_, Inspected::Failed(error)) => vec![error.clone()],
        Page::Details(name, Inspected::Done(details)) => detail_lines(names.of(name), details, &state.whole),
        Page::Latency(name) => {
            let latencies = state.latest.as_ref().map_or(&[][..], |latest| &latest.latencies);
            let lines = latency::titled(latencies, &names)
                .flat_map(|(title, each)| latency::spread_lines(each, &title, state.whole.resolution_ns));
            let hint = (!latencies.is_empty()).then(|| "e explains the slowest call of the last stretch".to_owned());
            or_else(lines.chain(hint).collect(), format!("waiting for a call of {} to end", names.of(name)))
        }
        Page::Explanation(name, lines) => {
            or_else(lines.clone(), format!("decoding the last stretch for {}", names.of(name)))
        }
        Page::Output => or_else(state.output.clone(), "there is no output so far".into()),
        Page::Gaps => {
            let mut text = Vec::new();
            // Writing to memory cannot fail.
            let _ = table::write_heading(&mut text, "in the whole run", &state.whole);
            let wrap = |line: &str| {
                line.chars().collect::<Vec<_>>().chunks(width.max(1)).map(String::from_iter).collect::<Vec<_>>()
            };
            String::from_utf8_lossy(&text).lines().flat_map(wrap).collect()
        }
    }
}

fn detail_lines(name: &str, Details { relatives, annotation }: &Details, report: &Report) -> Vec<String> {
    const MAX_RELATIVES: usize = 4;
    const MAX_INSTRUCTIONS: usize = 40;
    let mut lines = vec![format!("{name}, in the last stretch")];
    for (relatives, noun) in [(&relatives.callers, "caller"), (&relatives.callees, "callee")] {
        lines.extend(table::relative_lines(relatives, noun, report).into_iter().take(1 + MAX_RELATIVES));
    }
    if let Some(annotation) = annotation {
        let mut hot: Vec<_> = annotation.instructions.iter().filter(|instruction| instruction.count != 0).collect();
        hot.sort_by_key(|instruction| Reverse(instruction.count));
        lines.extend(annotation::lines(annotation, hot.into_iter().take(MAX_INSTRUCTIONS)));
    }
    lines
}
