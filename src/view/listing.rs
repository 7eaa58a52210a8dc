//! The listing of branches.

use std::io::{self, Write};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::format::seconds;
use super::table::gap_line;
use crate::code::Catalog;
use crate::flow::{Branch, BranchKind, Outage, Sink, Site, Slice};
use crate::profile::{Change, Ledger, Listener, Notice, describe};
use crate::pt::clock::Conversion;
use crate::stream::{Gap, printable};
use crate::units::Tid;
use crate::x86::Class;

/// Writes a line for each transfer of control, and for each gap where it falls.
pub struct Branches<W> {
    out: W,
    result: io::Result<()>,
    clock: Option<Conversion>,
    catalog: Catalog,
    /// A pause comes in many parts, which are added up until something else happens.
    pauses: Ledger,
    names: FxHashMap<Tid, Arc<str>>,
}

impl<W: Write> Branches<W> {
    pub fn new(out: W, clock: Option<Conversion>) -> Branches<W> {
        Branches {
            out,
            result: Ok(()),
            clock,
            catalog: Catalog::default(),
            pauses: Ledger::default(),
            names: FxHashMap::default(),
        }
    }

    pub fn finish(mut self) -> io::Result<()> {
        self.end_pauses();
        self.result.and_then(|()| self.out.flush())
    }

    fn write_branch(&mut self, branch: Branch) -> io::Result<()> {
        let name = self.names.get(&branch.thread.tid).map_or("[unknown]", |name| name);
        write!(self.out, "{name:>15} {:>7} ", branch.thread.tid.0 as i32)?;
        if let Some(cpu) = branch.cpu {
            write!(self.out, "[{:03}] ", cpu.0)?;
        }
        if let Some(time) = self.clock.and_then(|clock| clock.nanos(branch.time)) {
            write!(self.out, "{}: ", seconds(time))?;
        }
        write!(self.out, "{:<13} ", kind_name(branch.kind))?;
        self.write_site(branch.from)?;
        write!(self.out, " => ")?;
        self.write_site(branch.to)?;
        writeln!(self.out)
    }

    /// An end outside the traced code is 0, as in perf's listing.
    fn write_site(&mut self, site: Option<Site>) -> io::Result<()> {
        write!(self.out, "{:x} ", site.map_or(0, |site| site.address.0))?;
        match site.and_then(|site| site.place) {
            Some(place) => write!(self.out, "{}+{:#x}", self.catalog.function(place.function).name, place.offset),
            None => write!(self.out, "[unknown]"),
        }
    }

    fn end_pauses(&mut self) {
        if !self.pauses.is_empty() {
            std::mem::take(&mut self.pauses).gaps().iter().for_each(|gap| self.gap(gap));
        }
    }

    fn gap(&mut self, gap: &Gap) {
        if self.result.is_ok() {
            self.result = writeln!(self.out, "# gap {}", gap_line(gap));
        }
    }
}

fn kind_name(kind: BranchKind) -> &'static str {
    match kind {
        BranchKind::Begin => "begin",
        BranchKind::Interrupt => "interrupt",
        BranchKind::Instruction(Class::Conditional) => "cond",
        BranchKind::Instruction(Class::Jump | Class::Plain) => "jump",
        BranchKind::Instruction(Class::Call | Class::CallNext) => "call",
        BranchKind::Instruction(Class::IndirectJump) => "indirect_jump",
        BranchKind::Instruction(Class::IndirectCall) => "indirect_call",
        BranchKind::Instruction(Class::Return) => "return",
        BranchKind::Instruction(Class::Far) => "far",
    }
}

impl<W: Write> Sink for Branches<W> {
    const LISTS: bool = true;

    fn branch(&mut self, branch: Branch) {
        self.end_pauses();
        if self.result.is_ok() {
            self.result = self.write_branch(branch);
        }
    }

    fn lose(&mut self, outage: Outage, affected: &[Slice]) {
        describe(&outage, affected, self.clock).iter().for_each(|gap| self.gap(gap));
    }
}

impl<W: Write> Listener for Branches<W> {
    fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Object(object) => self.catalog.add(object),
            Notice::Gap(gap) if gap.cause.is_pause() => self.pauses.add(gap),
            Notice::Gap(gap) => self.gap(&gap),
            Notice::Change(thread, Change::Named(name) | Change::Execed(name)) => {
                self.names.insert(thread.tid, printable(&name).into());
            }
            Notice::Change(thread, Change::Born { parent }) => {
                self.names.extend(self.names.get(&parent.tid).cloned().map(|name| (thread.tid, name)));
            }
            Notice::Change(thread, Change::Exited) => _ = self.names.remove(&thread.tid),
            Notice::Change(_, Change::Found) | Notice::Exposure(_) => {}
        }
    }

    fn wants_more(&self) -> bool {
        self.result.is_ok()
    }
}
