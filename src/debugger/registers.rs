//! x86-64 as gdb sees it, with registers that can be unavailable.

use std::fmt::Write;
use std::num::NonZeroUsize;
use std::sync::LazyLock;

use gdbstub::arch::{Arch, RegId, Registers};

use super::layout::Values;

/// Each with its number in DWARF. The first must be known, since lldb tries on it whether single registers can be read.
const GENERAL: [(&str, usize); 17] = [
    ("rip", 16),
    ("rax", 0),
    ("rbx", 3),
    ("rcx", 2),
    ("rdx", 1),
    ("rsi", 4),
    ("rdi", 5),
    ("rbp", 6),
    ("rsp", 7),
    ("r8", 8),
    ("r9", 9),
    ("r10", 10),
    ("r11", 11),
    ("r12", 12),
    ("r13", 13),
    ("r14", 14),
    ("r15", 15),
];

/// gdb takes a description for Linux only with all of these. Each is a feature, names, their bits and their type.
const OTHERS: [(&str, &str, usize, &str); 6] = [
    ("core", "eflags cs ss ds es fs gs", 32, "int32"),
    ("core", "st0 st1 st2 st3 st4 st5 st6 st7", 80, "i387_ext"),
    ("core", "fctrl fstat ftag fiseg fioff foseg fooff fop", 32, "int32"),
    ("sse", "xmm0 xmm1 xmm2 xmm3 xmm4 xmm5 xmm6 xmm7 xmm8 xmm9 xmm10 xmm11 xmm12 xmm13 xmm14 xmm15", 128, "uint128"),
    ("sse", "mxcsr", 32, "int32"),
    ("linux", "orig_rax", 64, "int64"),
];

fn others() -> impl Iterator<Item = (&'static str, &'static str, usize, &'static str)> {
    OTHERS
        .into_iter()
        .flat_map(|(feature, names, bits, kind)| names.split(' ').map(move |name| (feature, name, bits, kind)))
}

fn description() -> String {
    let kind = |name| match name {
        "rip" => "code_ptr",
        "rsp" | "rbp" => "data_ptr",
        _ => "int64",
    };
    let all = Vec::from_iter(GENERAL.map(|(name, _)| ("core", name, 64, kind(name))).into_iter().chain(others()));
    let mut text = "<target><architecture>i386:x86-64</architecture><osabi>GNU/Linux</osabi>".to_owned();
    for of_one in all.chunk_by(|a, b| a.0 == b.0) {
        let _ = write!(text, r#"<feature name="org.gnu.gdb.i386.{}">"#, of_one[0].0);
        for (_, name, bits, kind) in of_one {
            let _ = write!(text, r#"<reg name="{name}" bitsize="{bits}" type="{kind}"/>"#);
        }
        text += "</feature>";
    }
    text + "</target>"
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct KnownRegisters(pub Values);

impl Registers for KnownRegisters {
    type ProgramCounter = u64;

    fn pc(&self) -> u64 {
        self.0[16].unwrap_or_default()
    }

    fn gdb_serialize(&self, write_byte: impl FnMut(Option<u8>)) {
        let general = GENERAL
            .iter()
            .flat_map(|&(_, number)| self.0[number].map_or([None; 8], |value| value.to_le_bytes().map(Some)));
        general.chain(others().flat_map(|(_, _, bits, _)| std::iter::repeat_n(None, bits / 8))).for_each(write_byte);
    }

    /// A write is refused later, with its reason. To fail here would end the session.
    fn gdb_deserialize(&mut self, _: &[u8]) -> Result<(), ()> {
        Ok(())
    }
}

/// A register by its number in DWARF. `None` stands for those that are never known.
#[derive(Debug)]
pub struct RegisterNumber(pub Option<usize>);

impl RegId for RegisterNumber {
    fn from_raw_id(id: usize) -> Option<(RegisterNumber, Option<NonZeroUsize>)> {
        let general = GENERAL.into_iter().map(|(_, number)| (Some(number), 64));
        let (number, bits) = general.chain(others().map(|(_, _, bits, _)| (None, bits))).nth(id)?;
        Some((RegisterNumber(number), NonZeroUsize::new(bits / 8)))
    }
}

pub enum Amd64 {}

impl Arch for Amd64 {
    type Usize = u64;
    type Registers = KnownRegisters;
    type BreakpointKind = usize;
    type RegId = RegisterNumber;

    fn target_description_xml() -> Option<&'static str> {
        static TEXT: LazyLock<String> = LazyLock::new(description);
        Some(&TEXT)
    }
}
