//! Makes up a stack on which a debugger's own unwinder finds our frames.
//!
//! It has only the words that the unwinder reads: return addresses, and the registers that other frames are found by.
//! A frame's address depends only on those beneath it, so it stays the same for as long as the frame lasts. `next` and
//! `finish` rely on that.

use std::collections::BTreeMap;
use std::rc::Rc;

use gimli::X86_64;
use rustc_hash::FxHashMap;

use super::memory::Memory;
use super::stack::Resumption;
use super::unwinding::{Formula, Row, Slot, Unwinding};
use crate::units::Address;

/// Linux maps nothing here unless it is asked to. Each thread has its share below it.
const TOP: u64 = 0x7000_0000_0000;
const SHARE: u64 = 1 << 36;
const SHARES: u64 = 256;
/// The room for the variables of a frame whose size no row gives. None of them may lie on a word that can be read.
const UNKNOWN_SIZE: u64 = 16 << 20;

/// By DWARF's numbers, of which the last is the return address's.
pub type Values = [Option<u64>; 17];

#[derive(Debug, Default)]
pub struct Layout {
    /// Those of the innermost frame.
    pub registers: Values,
    /// By their addresses.
    words: BTreeMap<u64, u64>,
}

impl Layout {
    /// The index of the thread in whose share `address` lies, modulo the number of shares.
    pub fn owner_of(address: Address) -> Option<usize> {
        Some(TOP.checked_sub(address.0)? / SHARE).filter(|&share| share < SHARES).map(|share| share as usize)
    }

    /// Fills as much of `buffer` as is known from `address` on, and returns how much that is.
    pub fn read(&self, Address(address): Address, buffer: &mut [u8]) -> usize {
        let byte_at = |address: u64| {
            let (start, word) = self.words.range(..=address).next_back()?;
            word.to_le_bytes().get((address - start) as usize).copied()
        };
        let known = (0..buffer.len()).map_while(|index| byte_at(address.checked_add(index as u64)?));
        known.zip(buffer.iter_mut()).map(|(byte, slot)| *slot = byte).count()
    }

    /// Adds a frame that goes on at `address` above those so far.
    fn push(&mut self, address: Address, Row { cfa: rule, slots }: &Row) {
        let (caller, rsp) = (self.registers, usize::from(X86_64::RSP.0));
        let (cfa, &Formula { register, through, offset }) = (caller[rsp].unwrap_or(TOP), rule);
        let own = &mut self.registers;
        for slot in slots {
            own.get_mut(usize::from(slot.saved.0)).into_iter().for_each(|value| *value = None);
        }
        let target = cfa.wrapping_sub(offset as u64);
        let base = if through.is_some() { cfa.wrapping_sub(UNKNOWN_SIZE) } else { target };
        self.words.extend(through.map(|distance| (base.wrapping_add_signed(distance), target)));
        own[rsp] = Some(base.wrapping_sub(UNKNOWN_SIZE));
        own.get_mut(usize::from(register.0)).into_iter().for_each(|value| *value = Some(base));
        own[usize::from(X86_64::RA.0)] = Some(address.0);
        for &Slot { saved, base, offset } in slots {
            let value_of = |values: &Values, register: gimli::Register| *values.get(usize::from(register.0))?;
            let start = base.map_or(Some(cfa), |base| value_of(own, base));
            self.words.extend(start.map(|start| start.wrapping_add_signed(offset)).zip(value_of(&caller, saved)));
        }
    }
}

/// Keeps the rows that it has looked up.
#[derive(Default)]
pub struct Layouts {
    /// By the index of the file.
    files: FxHashMap<usize, Unwinding>,
    rows: FxHashMap<Address, Rc<Row>>,
}

impl Layouts {
    fn row(&mut self, address: Address, memory: &mut Memory) -> Row {
        let Some(index) = memory.file_at(address) else { return Row::frameless() };
        let file = &memory.files[index];
        if let Some(row) =
            self.files.entry(index).or_insert_with(|| Unwinding::read(&file.file)).row(file.own_address(address))
        {
            return row;
        }
        let place = memory.places_at(address).next();
        place.map_or_else(Row::frameless, |place| {
            Row::of_prologue(memory.catalog.text(place.function).0, place.offset as usize)
        })
    }

    /// `frames` have the innermost first. They are those of the thread with this index.
    pub fn lay_out(&mut self, frames: &[Resumption], thread: usize, memory: &mut Memory) -> Layout {
        let mut layout = Layout::default();
        layout.registers[usize::from(X86_64::RSP.0)] = Some(TOP - thread as u64 % SHARES * SHARE - UNKNOWN_SIZE);
        for &frame in frames.iter().rev() {
            let within = match frame {
                Resumption::At(address) => address,
                Resumption::AfterCall(address) => address.plus(u64::MAX),
            };
            let row = self.rows.get(&within).cloned().unwrap_or_else(|| self.row(within, memory).into());
            layout.push(frame.address(), &row);
            self.rows.insert(within, row);
        }
        layout
    }
}
