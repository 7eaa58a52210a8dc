//! Branches, instructions and PTWRITE values, in order of time.

use std::io::{self, Write};

use super::{Lines, Listed};
use crate::code::{Catalog, Place, SourceFrame, Space};
use crate::flow::{Branch, BranchKind, Executed, Site, WhoAndWhen};
use crate::pipeline::{Listener, Names};
use crate::pt::clock::Conversion;
use crate::stream::{Gap, Warning};
use crate::units::Address;
use crate::view::annotation::marks;
use crate::x86::{self, Class, Disassembler};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Show {
    Branches,
    Instructions {
        with_source: bool,
    },
    /// For programs, like `Addresses`.
    Writes,
    Addresses,
}

impl Show {
    /// Whether gaps and warnings are shown where they fall. A listing for programs has no place for them.
    pub fn has_remarks(self) -> bool {
        matches!(self, Show::Branches | Show::Instructions { .. })
    }
}

pub struct Listing<W> {
    lines: Lines<W>,
    show: Show,
    disassembler: Disassembler,
    /// Where the last instruction came from.
    source: Vec<SourceFrame>,
    /// Unless it is empty, a branch is listed only if it leaves or enters one of these.
    pub spaces: Vec<Space>,
}

impl<W: Write> Listing<W> {
    pub fn new(out: W, show: Show, clock: Option<Conversion>) -> Listing<W> {
        Listing {
            lines: Lines::new(out, clock),
            show,
            disassembler: Disassembler::default(),
            source: Vec::new(),
            spaces: Vec::new(),
        }
    }

    pub fn finish(self) -> io::Result<Listed> {
        self.lines.finish()
    }

    fn line(&mut self, who: WhoAndWhen, names: &Names, text: &str) {
        self.lines.begin(names.of(who.thread), who).extend_from_slice(text.as_bytes());
        self.lines.end();
    }

    fn instructions(&mut self, executed: Executed<'_>, with_source: bool, names: &mut Names) {
        let Executed { who, address: start, place, bytes, mode, is_patched } = executed;
        for (address, _) in x86::instructions(start, bytes, mode) {
            let into = address.0.wrapping_sub(start.0);
            let place = Place { offset: place.offset.wrapping_add(into as u32), ..place };
            if with_source {
                self.cite(place, &mut names.catalog);
            }
            let site = site_text(Some(Site { address, place: Some(place) }), &mut names.catalog);
            let marks = marks(names.catalog.patchable(place), is_patched);
            let text = format!("{site:<48} {}{marks}", self.disassembler.text(address, &bytes[into as usize..], mode));
            self.line(who, names, &text);
        }
    }

    /// Says where the instructions to come are from, if that has changed.
    fn cite(&mut self, place: Place, catalog: &mut Catalog) {
        let mut frames = catalog.source(place);
        frames.retain(|frame| frame.line.is_some());
        if frames != self.source {
            if frames.is_empty() {
                self.lines.remark("no source line");
            }
            for (index, SourceFrame { function, line }) in frames.iter().enumerate() {
                let Some(line) = line else { continue };
                let how = if index == 0 { "" } else { "  inlined at " };
                let function = function.as_ref().map(|name| &*name.text).unwrap_or("an unknown function");
                self.lines.remark(&format!("{how}{line} in {function}"));
            }
            self.source = frames;
        }
    }
}

/// An end outside the traced code is 0, as in perf's listing.
fn site_text(site: Option<Site>, catalog: &mut Catalog) -> String {
    let Some(Site { address, place: Some(place) }) = site else {
        return format!("{:x} [unknown]", site.map_or(0, |site| site.address.0));
    };
    let function = catalog.function(place.function);
    let (sign, distance) = (if place.signed_offset() < 0 { "-" } else { "+" }, place.signed_offset().unsigned_abs());
    match function.space.is_guest() {
        true => format!("{:x} {}{sign}{distance:#x} [{}]", address.0, function.name.text, function.space.name()),
        false => format!("{:x} {}{sign}{distance:#x}", address.0, function.name.text),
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

impl<W: Write> Listener for Listing<W> {
    fn branch(&mut self, Branch { kind, who, from, to }: Branch, names: &mut Names) {
        let mut spaces = [from, to].into_iter().filter_map(|site| Some(site?.place?.function.space()));
        if self.show == Show::Branches && (self.spaces.is_empty() || spaces.any(|space| self.spaces.contains(&space))) {
            let from = site_text(from, &mut names.catalog);
            let to = site_text(to, &mut names.catalog);
            self.line(who, names, &format!("{:<13} {from} => {to}", kind_name(kind)));
        }
    }

    fn execute(&mut self, executed: Executed<'_>, names: &mut Names) {
        match self.show {
            Show::Instructions { with_source } => self.instructions(executed, with_source, names),
            Show::Addresses => {
                for (address, _) in x86::instructions(executed.address, executed.bytes, executed.mode) {
                    self.lines.bare(format_args!("{:x}", address.0));
                }
            }
            Show::Branches | Show::Writes => {}
        }
    }

    fn write(&mut self, at: Option<Address>, value: u64) {
        if self.show == Show::Writes {
            self.lines.bare(format_args!("{:x} {value:x}", at.unwrap_or_default().0));
        }
    }

    fn gap(&mut self, gap: &Gap) {
        if self.show.has_remarks() {
            self.lines.gap(gap);
        }
    }

    fn warning(&mut self, warning: &Warning) {
        if self.show.has_remarks() {
            self.lines.remark(&format!("warning: {warning}"));
        }
    }

    fn wants_more(&self) -> bool {
        self.lines.result.is_ok()
    }
}
