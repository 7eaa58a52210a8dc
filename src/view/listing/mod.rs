//! What was executed, a line at a time, with each gap where it falls.

mod calls;
mod flow;
mod last;
mod sieve;

use std::io::{self, Write};

pub use calls::Calls;
pub use flow::{Listing, Show};
pub use last::LastItems;
pub use sieve::{Limits, Sieve};

use super::format::push_digits;
use super::table::gap_line;
use crate::flow::WhoAndWhen;
use crate::gaps::GapList;
use crate::pt::clock::Conversion;
use crate::stream::Gap;
use crate::units::{Cpu, Tid};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listed {
    Nothing,
    Something,
}

/// Writes lines until the first failure, which it keeps.
struct Lines<W> {
    out: W,
    result: io::Result<()>,
    is_empty: bool,
    clock: Option<Conversion>,
    line: Vec<u8>,
    /// The start of the last line, and what it was made from.
    prefix: Vec<u8>,
    name: String,
    place: Option<(Tid, Option<Cpu>)>,
    /// A pause comes in many parts, which are added up until something else happens.
    pauses: GapList,
}

impl<W: Write> Lines<W> {
    fn new(out: W, clock: Option<Conversion>) -> Lines<W> {
        Lines {
            out,
            result: Ok(()),
            is_empty: true,
            clock,
            line: Vec::new(),
            prefix: Vec::new(),
            name: String::new(),
            place: None,
            pauses: GapList::default(),
        }
    }

    /// Starts a line with who ran, where and when, as perf does.
    fn begin(&mut self, name: &str, WhoAndWhen { thread, cpu, time }: WhoAndWhen) -> &mut Vec<u8> {
        self.end_pauses();
        if self.place.replace((thread.tid, cpu)) != Some((thread.tid, cpu)) || self.name != name {
            let place = cpu.map_or(String::new(), |cpu| format!("[{:03}] ", cpu.0));
            self.prefix = format!("{name:>15} {:>7} {place}", thread.tid.own().0 as i32).into_bytes();
            self.name = name.to_owned();
        }
        self.line.extend_from_slice(&self.prefix);
        if let Some(time) = self.clock.and_then(|clock| clock.nanos(time)) {
            push_digits(&mut self.line, time.0 / 1_000_000_000, 1, b'0');
            self.line.push(b'.');
            push_digits(&mut self.line, time.0 % 1_000_000_000, 9, b'0');
            self.line.extend_from_slice(b": ");
        }
        &mut self.line
    }

    fn end(&mut self) {
        self.is_empty = false;
        self.line.push(b'\n');
        if self.result.is_ok() {
            self.result = self.out.write_all(&self.line);
        }
        self.line.clear();
    }

    /// A whole line, without who ran.
    fn bare(&mut self, text: std::fmt::Arguments<'_>) {
        self.is_empty = false;
        if self.result.is_ok() {
            self.result = writeln!(self.out, "{text}");
        }
    }

    fn remark(&mut self, text: &str) {
        self.bare(format_args!("# {text}"));
    }

    fn gap(&mut self, gap: &Gap) {
        if gap.cause.is_pause() { self.pauses.add(gap.clone()) } else { self.remark(&format!("gap {}", gap_line(gap))) }
    }

    fn end_pauses(&mut self) {
        if !self.pauses.is_empty() {
            for gap in std::mem::take(&mut self.pauses).gaps() {
                self.remark(&format!("gap {}", gap_line(&gap)));
            }
        }
    }

    fn finish(mut self) -> io::Result<Listed> {
        self.end_pauses();
        self.result.and_then(|()| self.out.flush())?;
        Ok(if self.is_empty { Listed::Nothing } else { Listed::Something })
    }
}
