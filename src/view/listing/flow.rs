//! Branches, instructions and PTWRITE values, in order of time.

use std::io::{self, Write};
use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::Lines;
use crate::code::{Catalog, Place, SourceFrame};
use crate::flow::{Branch, BranchKind, Executed, Outage, Sink, Site, ThreadSpan, WhoAndWhen};
use crate::profile::{Change, Ledger, Listener, Notice, Selection, describe};
use crate::pt::clock::Conversion;
use crate::stream::Gap;
use crate::units::{Address, Tid};
use crate::view::annotation::marks;
use crate::x86::{self, Class, Disassembler};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Show {
    Branches,
    Instructions { with_source: bool },
    Writes,
}

pub struct Listing<W> {
    lines: Lines<W>,
    show: Show,
    selection: Selection,
    catalog: Catalog,
    names: FxHashMap<Tid, Arc<str>>,
    disassembler: Disassembler,
    source: Vec<SourceFrame>,
    /// The gaps of a listing for programs, which has no place for them.
    ledger: Ledger,
}

impl<W: Write> Listing<W> {
    pub fn new(out: W, show: Show, clock: Option<Conversion>, selection: Selection) -> Listing<W> {
        let (catalog, names, disassembler, source, ledger) = Default::default();
        Listing { lines: Lines::new(out, clock), show, selection, catalog, names, disassembler, source, ledger }
    }

    /// Returns the gaps that it has not shown.
    pub fn finish(self) -> io::Result<Vec<Gap>> {
        self.lines.finish().map(|()| self.ledger.gaps())
    }

    fn line(&mut self, who: WhoAndWhen, text: &str) {
        let unnamed = if who.thread.tid == Tid(0) { "swapper" } else { "[unknown]" };
        let name = self.names.get(&who.thread.tid).map_or(unnamed, |name| name);
        self.lines.begin(name, who).extend_from_slice(text.as_bytes());
        self.lines.end();
    }

    /// An end outside the traced code is 0, as in perf's listing.
    fn site(&mut self, site: Option<Site>) -> String {
        let Some(Site { address, place: Some(place) }) = site else {
            return format!("{:x} [unknown]", site.map_or(0, |site| site.address.0));
        };
        let function = self.catalog.function(place.function);
        match function.space.is_guest() {
            true => format!("{:x} {}+{:#x} [{}]", address.0, function.name, place.offset, function.space.name()),
            false => format!("{:x} {}+{:#x}", address.0, function.name, place.offset),
        }
    }

    /// Says where the instructions to come are from, if that has changed.
    fn cite(&mut self, place: Place) {
        let frames = self.catalog.source(place);
        if frames != self.source {
            for (index, SourceFrame { function, file, line }) in frames.iter().enumerate() {
                let how = if index == 0 { "" } else { "  inlined at " };
                self.lines
                    .remark(&format!("{how}{file}:{line} in {}", function.as_deref().unwrap_or("an unknown function")));
            }
            self.source = frames;
        }
    }
}

fn kind_name(kind: BranchKind) -> &'static str {
    match kind {
        BranchKind::Begin => "begin",
        BranchKind::Interrupt => "interrupt",
        BranchKind::Abort => "abort",
        BranchKind::VmExit => "vmexit",
        BranchKind::Instruction(Class::Conditional) => "cond",
        BranchKind::Instruction(Class::Jump | Class::Plain) => "jump",
        BranchKind::Instruction(Class::Call | Class::CallNext | Class::CallOver) => "call",
        BranchKind::Instruction(Class::IndirectJump) => "indirect_jump",
        BranchKind::Instruction(Class::IndirectCall) => "indirect_call",
        BranchKind::Instruction(Class::Return) => "return",
        BranchKind::Instruction(Class::VmEntry) => "vmentry",
        BranchKind::Instruction(Class::Far | Class::SystemCall | Class::SystemReturn | Class::PageSwitch) => "far",
    }
}

impl<W: Write> Sink for Listing<W> {
    const LISTS: bool = true;

    fn branch(&mut self, Branch { kind, who, from, to }: Branch) {
        if self.show == Show::Branches {
            let text = format!("{:<13} {} => {}", kind_name(kind), self.site(from), self.site(to));
            self.line(who, &text);
        }
    }

    fn execute(&mut self, Executed { who, address: start, place, bytes, mode, is_patched }: Executed<'_>) {
        let Show::Instructions { with_source } = self.show else { return };
        for (address, _) in x86::instructions(start, bytes, mode) {
            let into = address.0.wrapping_sub(start.0);
            let place = Place { offset: place.offset.wrapping_add(into as u32), ..place };
            if with_source {
                self.cite(place);
            }
            let (site, marks) = (
                self.site(Some(Site { address, place: Some(place) })),
                marks(self.catalog.patchable(place), is_patched),
            );
            let text = format!("{site:<48} {}{marks}", self.disassembler.text(address, &bytes[into as usize..], mode));
            self.line(who, &text);
        }
    }

    fn write(&mut self, _: WhoAndWhen, at: Option<Address>, value: u64) {
        if self.show == Show::Writes {
            self.lines.line.extend_from_slice(format!("{:x} {value:x}", at.unwrap_or_default().0).as_bytes());
            self.lines.end();
        }
    }

    fn lose(&mut self, outage: Outage, affected: &[ThreadSpan]) {
        describe(&outage, affected, self.lines.clock).into_iter().for_each(|gap| self.notice(Notice::Gap(gap)));
    }
}

impl<W: Write> Listener for Listing<W> {
    fn notice(&mut self, notice: Notice) {
        match notice {
            Notice::Object(object) => self.catalog.add(object),
            Notice::Gap(gap) if !self.selection.has_gap(&gap) => {}
            Notice::Gap(gap) if self.show == Show::Writes => self.ledger.add(gap),
            Notice::Gap(gap) => self.lines.gap(&gap),
            Notice::Warning(text) if self.show != Show::Writes => self.lines.remark(&format!("warning: {text}")),
            Notice::Change(thread, Change::Born { name, .. } | Change::Named(name) | Change::Execed(name)) => {
                self.names.insert(thread.tid, name);
            }
            Notice::Change(thread, Change::Exited) => _ = self.names.remove(&thread.tid),
            _ => {}
        }
    }

    fn wants_more(&self) -> bool {
        self.lines.result.is_ok()
    }
}
