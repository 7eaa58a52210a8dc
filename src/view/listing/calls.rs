//! Calls, indented by their depth, each with its duration where it ends.

use std::io::{self, Write};

use super::{Lines, Listed};
use crate::code::{Catalog, Space};
use crate::flow::WhoAndWhen;
use crate::pt::clock::Conversion;
use crate::stacks::{Boundary, Observer, Serial, Slice, ThreadInfo};
use crate::stream::Gap;
use crate::units::Nanos;
use crate::view::format::push_digits;

/// Deeper calls start again at the left, with their depth.
const MAX_INDENT: usize = 64;
const DURATION_WIDTH: usize = 15;

pub struct Calls<W> {
    lines: Lines<W>,
    /// The line that opens the latest call, which is not needed if the call ends next.
    held: Vec<u8>,
    /// That of its slice.
    holder: Option<Serial>,
    resolution: Option<Nanos>,
}

impl<W: Write> Calls<W> {
    pub fn new(out: W, clock: Option<Conversion>, resolution: Option<Nanos>) -> Calls<W> {
        Calls { lines: Lines::new(out, clock), held: Vec::new(), holder: None, resolution }
    }

    pub fn finish(mut self) -> io::Result<Listed> {
        self.release();
        self.lines.finish()
    }

    fn release(&mut self) {
        if self.holder.take().is_some() {
            std::mem::swap(&mut self.held, &mut self.lines.line);
            self.lines.end();
        }
    }
}

fn push_microseconds(line: &mut Vec<u8>, span: Nanos) {
    push_digits(line, span.0 / 1000, DURATION_WIDTH - 7, b' ');
    line.push(b'.');
    push_digits(line, span.0 % 1000, 3, b'0');
    line.extend_from_slice(" µs".as_bytes());
}

/// A call within which the clock has not moved is only known to be shorter than its `resolution`.
fn push_duration(line: &mut Vec<u8>, span: Option<Nanos>, resolution: Option<Nanos>) {
    match (span, resolution) {
        (None, _) => line.resize(line.len() + DURATION_WIDTH, b' '),
        (Some(Nanos(0)), None) => line.extend_from_slice(b"        unknown"),
        (Some(Nanos(0)), Some(resolution)) => {
            let start = line.len();
            push_microseconds(line, resolution);
            let padding = line[start..].iter().take_while(|&&byte| byte == b' ').count();
            line[start + padding.saturating_sub(1)] = b'<';
        }
        (Some(span), _) => push_microseconds(line, span),
    }
}

fn push_name(line: &mut Vec<u8>, call: &Slice, before: &str, catalog: &mut Catalog) {
    line.resize(line.len() + 2 + 2 * (call.depth % MAX_INDENT), b' ');
    if call.depth >= MAX_INDENT {
        line.extend_from_slice(format!("[{}] ", call.depth).as_bytes());
    }
    line.extend_from_slice(before.as_bytes());
    let function = catalog.function(call.function);
    match function.space {
        Space::User => line.extend_from_slice(function.name.text.as_bytes()),
        space => {
            for part in [&function.name.text, " [", space.name(), "]"] {
                line.extend_from_slice(part.as_bytes());
            }
        }
    }
}

impl<W: Write> Observer for Calls<W> {
    fn enter(&mut self, call: &Slice, info: &mut ThreadInfo<'_>) {
        self.release();
        let line = self.lines.begin(info.name, WhoAndWhen { thread: info.thread, cpu: info.cpu, time: call.start });
        line.resize(line.len() + DURATION_WIDTH, b' ');
        push_name(line, call, "", info.catalog);
        line.extend_from_slice(match call.opening {
            Boundary::Seen => b" {",
            Boundary::Switch => b" {  (resumed)",
            Boundary::Unseen => b" {  (its start was not seen)",
        });
        std::mem::swap(&mut self.held, line);
        self.holder = Some(call.serial);
    }

    fn exit(&mut self, call: &Slice, info: &mut ThreadInfo<'_>) {
        let is_whole = call.opening == Boundary::Seen && call.closing == Boundary::Seen;
        let is_leaf = is_whole && self.holder.take_if(|holder| *holder == call.serial).is_some();
        self.release();
        self.held.clear();
        let span = self.lines.clock.zip(call.duration()).map(|(clock, ticks)| clock.span(ticks));
        let line = self.lines.begin(
            info.name,
            WhoAndWhen { thread: info.thread, cpu: info.cpu, time: if is_leaf { call.start } else { call.end } },
        );
        push_duration(line, span, self.resolution);
        push_name(line, call, if is_leaf { "" } else { "} " }, info.catalog);
        line.extend_from_slice(match call.closing {
            Boundary::Seen => b"",
            Boundary::Switch => b"  (switched out)",
            Boundary::Unseen => b"  (its end was not seen)",
        });
        self.lines.end();
    }

    fn gap(&mut self, gap: &Gap) {
        self.release();
        self.lines.gap(gap);
    }

    fn wants_more(&self) -> bool {
        self.lines.result.is_ok()
    }
}
