//! What a debugger expects of a frame at some address: the rule for its CFA, and where it has saved its caller's registers.

use std::fs::File;
use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, Encoding, EndianSlice, EvaluationResult, Expression, Format,
    LittleEndian, Location, Register, RegisterRule, UnwindContext, UnwindSection, Value, X86_64,
};

use crate::code::Headers;
use crate::units::ObjectAddress;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// A register plus `offset`. With `through`, it is the word at that distance from the register, plus `offset`.
#[derive(Clone, Copy, Debug)]
pub struct Formula {
    pub register: Register,
    pub through: Option<i64>,
    pub offset: i64,
}

/// Where one of the caller's registers is kept.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub saved: Register,
    /// What `offset` counts from: one of the frame's own registers, or else its CFA.
    pub base: Option<Register>,
    pub offset: i64,
}

#[derive(Clone, Debug)]
pub struct Row {
    pub cfa: Formula,
    pub slots: Vec<Slot>,
}

impl Row {
    fn new(register: Register, offset: i64, has_pushed_rbp: bool) -> Row {
        let slots = [(X86_64::RA, -8), (X86_64::RBP, -16)].map(|(saved, offset)| Slot { saved, base: None, offset });
        Row {
            cfa: Formula { register, through: None, offset },
            slots: slots[..1 + usize::from(has_pushed_rbp)].to_vec(),
        }
    }

    /// What gdb assumes of code that it knows nothing about: the return address is on top of the stack.
    pub fn frameless() -> Row {
        Row::new(X86_64::RSP, 8, false)
    }

    /// What gdb makes of a function without rows, `offset` bytes into its `code`. It knows the usual prologue.
    pub fn of_prologue(code: &[u8], offset: usize) -> Row {
        let body = code.strip_prefix(b"\xf3\x0f\x1e\xfa").unwrap_or(code);
        match offset.saturating_sub(code.len() - body.len()) {
            _ if code.get(offset) == Some(&0xc3) => Row::frameless(),
            4.. if body.starts_with(b"\x55\x48\x89\xe5") => Row::new(X86_64::RBP, 16, true),
            1.. if body.starts_with(b"\x55") => Row::new(X86_64::RSP, 16, true),
            _ => Row::frameless(),
        }
    }
}

/// Evaluates `expression` with zero for its register and for the word that it reads, which leaves the offsets.
fn formula_of(expression: Expression<Bytes<'_>>, address: u64) -> Option<Formula> {
    let mut evaluation = expression.evaluation(Encoding { address_size: 8, format: Format::Dwarf32, version: 4 });
    evaluation.set_max_iterations(100);
    let (mut state, mut base, mut through) = (evaluation.evaluate().ok()?, None, None);
    loop {
        state = match state {
            // A PLT's rule asks how far into its entry the address is.
            EvaluationResult::RequiresRegister { register: X86_64::RA, .. } => {
                evaluation.resume_with_register(Value::Generic(address))
            }
            EvaluationResult::RequiresRegister { register, .. } => {
                base = Some(register);
                evaluation.resume_with_register(Value::Generic(0))
            }
            EvaluationResult::RequiresMemory { address, .. } => {
                through = Some(address as i64);
                evaluation.resume_with_memory(Value::Generic(0))
            }
            EvaluationResult::Complete => break,
            _ => return None,
        }
        .ok()?;
    }
    let Location::Address { address } = evaluation.result().first()?.location else { return None };
    Some(Formula { register: base?, through, offset: address as i64 })
}

/// `.eh_frame`, or `.debug_frame`, which is all that Go writes.
struct Section {
    bytes: Vec<u8>,
    is_eh_frame: bool,
    bases: BaseAddresses,
    /// The addresses of each entry and its offset, in order.
    entries: Vec<(Range<u64>, usize)>,
}

fn entries<'a, S: UnwindSection<Bytes<'a>>>(section: &S, bases: &BaseAddresses) -> Vec<(Range<u64>, usize)> {
    let (mut all, mut found) = (section.entries(bases), Vec::new());
    while let Ok(Some(entry)) = all.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(fde) = partial.parse(S::cie_from_offset)
        {
            found.push((fde.initial_address()..fde.end_address(), fde.offset()));
        }
    }
    found.sort_by_key(|(addresses, _)| addresses.start);
    found
}

fn row<'a, S: UnwindSection<Bytes<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: usize,
    address: u64,
) -> Option<Row> {
    let (entry, mut context) =
        (section.fde_from_offset(bases, offset.into(), S::cie_from_offset).ok()?, UnwindContext::new());
    let row = entry.unwind_info_for_address(section, bases, &mut context, address).ok()?;
    let cfa = match row.cfa() {
        &CfaRule::RegisterAndOffset { register, offset } => Formula { register, through: None, offset },
        CfaRule::Expression(expression) => formula_of(expression.get(section).ok()?, address)?,
    };
    let slots = row.registers().filter_map(|&(saved, ref rule)| match rule {
        &RegisterRule::Offset(offset) => Some(Slot { saved, base: None, offset }),
        RegisterRule::Expression(expression) => {
            let Formula { register, offset, .. } = formula_of(expression.get(section).ok()?, address)?;
            Some(Slot { saved, base: Some(register), offset })
        }
        _ => None,
    });
    Some(Row { cfa, slots: slots.collect() })
}

/// The rows of one file.
pub struct Unwinding(Vec<Section>);

impl Unwinding {
    pub fn read(file: &File) -> Unwinding {
        let headers = Headers::read(file);
        let read = |name: &str| {
            let (headers, is_eh_frame) = (headers.as_ref()?, name == ".eh_frame");
            let bases = BaseAddresses::default().set_eh_frame(headers.section(name)?.extent.address.0);
            let bytes = headers.content(file, name)?;
            let entries = match is_eh_frame {
                true => entries(&EhFrame::new(&bytes, LittleEndian), &bases),
                false => entries(&DebugFrame::new(&bytes, LittleEndian), &bases),
            };
            Some(Section { bytes, is_eh_frame, bases, entries })
        };
        Unwinding([".eh_frame", ".debug_frame"].into_iter().filter_map(read).collect())
    }

    pub fn row(&self, ObjectAddress(address): ObjectAddress) -> Option<Row> {
        self.0.iter().find_map(|Section { bytes, is_eh_frame, bases, entries }| {
            let last = entries[..entries.partition_point(|(addresses, _)| addresses.start <= address)].last();
            let &(_, offset) = last.filter(|(addresses, _)| addresses.contains(&address))?;
            match is_eh_frame {
                true => row(&EhFrame::new(bytes, LittleEndian), bases, offset, address),
                false => row(&DebugFrame::new(bytes, LittleEndian), bases, offset, address),
            }
        })
    }
}
