//! What an instruction does to the flow of control.

mod class;
mod faults;
mod format;
mod lengths;
mod stack;

pub use class::Class;
pub use faults::{Fault, can_raise};
pub use format::Disassembler;
use iced_x86::{Code, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Mnemonic, Register};
use lengths::Newer;
pub use stack::{
    INLINE_CALL_LENGTH, INLINE_TRAP, StackTop, StackUse, calls_inline_retpoline, ends_inline_retpoline,
    replaces_return_address,
};

use crate::units::Address;

/// The width of the code segment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Mode {
    Bits16,
    Bits32,
    #[default]
    Bits64,
}

impl Mode {
    pub fn bits(self) -> u32 {
        match self {
            Mode::Bits16 => 16,
            Mode::Bits32 => 32,
            Mode::Bits64 => 64,
        }
    }
}

/// One decoded instruction.
#[derive(Clone, Copy, Debug)]
pub struct Insn {
    pub length: u8,
    pub class: Class,
    /// From the end of the instruction to the target of a direct branch.
    pub displacement: i32,
    pub is_ptwrite: bool,
    pub stack: StackUse,
}

/// Why bytes are not an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undecodable {
    OutOfBytes,
    Unknown,
}

/// Whether `bytes` start with an instruction that compilers and linkers fill space with.
pub fn is_padding(bytes: &[u8], mode: Mode) -> bool {
    let instruction = Decoder::new(mode.bits(), bytes, DecoderOptions::NONE).decode();
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3) || bytes.starts_with(&[0, 0])
}

/// Reads consecutive instructions.
pub struct Reader<'a> {
    bytes: &'a [u8],
    decoder: Decoder<'a>,
    instruction: Instruction,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], mode: Mode) -> Reader<'a> {
        let decoder = Decoder::new(mode.bits(), bytes, DecoderOptions::NONE);
        Reader { bytes, decoder, instruction: Instruction::default() }
    }

    pub fn read(&mut self) -> Result<Insn, Undecodable> {
        let start = self.decoder.position();
        let instruction = &mut self.instruction;
        self.decoder.decode_out(instruction);
        match self.decoder.last_error() {
            DecoderError::None => {}
            error if self.decoder.bitness() == 64 => return self.read_newer(start, error),
            DecoderError::NoMoreBytes => return Err(Undecodable::OutOfBytes),
            _ => return Err(Undecodable::Unknown),
        }
        let displacement = instruction.near_branch_target().wrapping_sub(instruction.next_ip()) as i32;
        let class = match instruction.flow_control() {
            FlowControl::Next if instruction.op0_register() == Register::CR3 => Class::PageSwitch,
            FlowControl::Next | FlowControl::XbeginXabortXend | FlowControl::Exception => Class::Plain,
            FlowControl::ConditionalBranch => Class::Conditional,
            FlowControl::UnconditionalBranch if instruction.is_jmp_short_or_near() => Class::Jump,
            FlowControl::Call if instruction.is_call_near() && displacement == 0 => Class::CallNext,
            FlowControl::Call if instruction.is_call_near() => match self.bytes.get(self.decoder.position()) {
                Some(0xcc) if displacement == 1 => Class::CallOver,
                _ => Class::Call,
            },
            FlowControl::IndirectBranch if instruction.is_jmp_near_indirect() => Class::IndirectJump,
            FlowControl::IndirectCall if instruction.is_call_near_indirect() => Class::IndirectCall,
            FlowControl::Return if instruction.mnemonic() == Mnemonic::Ret => Class::Return,
            FlowControl::Return if instruction.mnemonic() != Mnemonic::Retf => Class::SystemReturn,
            FlowControl::Interrupt => Class::SystemCall,
            _ => match instruction.mnemonic() {
                Mnemonic::Syscall | Mnemonic::Sysenter => Class::SystemCall,
                Mnemonic::Vmlaunch | Mnemonic::Vmresume | Mnemonic::Vmrun => Class::VmEntry,
                _ => Class::Far,
            },
        };
        let direct = matches!(class, Class::Conditional | Class::Jump | Class::Call | Class::CallOver);
        let displacement = if direct { displacement } else { 0 };
        let is_ptwrite = matches!(instruction.code(), Code::Ptwrite_rm32 | Code::Ptwrite_rm64);
        Ok(Insn { length: instruction.len() as u8, class, displacement, is_ptwrite, stack: StackUse::of(instruction) })
    }

    /// iced-x86 has met an `error` in the instruction at `start`.
    #[cold]
    fn read_newer(&mut self, start: usize, error: DecoderError) -> Result<Insn, Undecodable> {
        let other = |length, class| Insn { length, class, displacement: 0, is_ptwrite: false, stack: StackUse::None };
        let insn = match lengths::read(&self.bytes[start..]) {
            None if error == DecoderError::NoMoreBytes => return Err(Undecodable::OutOfBytes),
            None => return Err(Undecodable::Unknown),
            Some(Newer::Plain { length }) => other(length, Class::Plain),
            Some(Newer::AbsoluteJump { length }) => other(length, Class::IndirectJump),
            Some(Newer::Older { bytes, extra }) => {
                let is_valid = !Decoder::new(64, &bytes, DecoderOptions::NONE).decode().is_invalid();
                let older =
                    is_valid.then(|| Reader::new(&bytes, Mode::Bits64).read()).ok_or(Undecodable::Unknown)??;
                Insn { length: older.length + extra, ..older }
            }
        };
        self.decoder.set_position(start + usize::from(insn.length)).map_err(|_| Undecodable::OutOfBytes)?;
        Ok(insn)
    }
}

/// Each instruction in `bytes`, which lie at `start`, with its address.
pub fn instructions(start: Address, bytes: &[u8], mode: Mode) -> impl Iterator<Item = (Address, Insn)> {
    let mut reader = Reader::new(bytes, mode);
    let mut next = start;
    std::iter::from_fn(move || {
        let insn = reader.read().ok()?;
        let address = next;
        next = address.plus(insn.length.into());
        Some((address, insn))
    })
}

/// Whether `bytes` are one near call, and nothing else.
pub fn is_call(bytes: &[u8], mode: Mode) -> bool {
    let is_whole = |insn: Insn| usize::from(insn.length) == bytes.len();
    Reader::new(bytes, mode)
        .read()
        .is_ok_and(|insn| is_whole(insn) && matches!(insn.class, Class::Call | Class::IndirectCall))
}

/// The constants that `bytes`, which lie at `address`, put into registers as a compiler does with an address.
pub fn loaded_addresses(bytes: &[u8], address: u64, mode: Mode) -> impl Iterator<Item = u64> {
    let instructions = Decoder::with_ip(mode.bits(), bytes, address, DecoderOptions::NONE).into_iter();
    instructions.filter_map(|instruction| match instruction.code() {
        Code::Lea_r64_m if instruction.is_ip_rel_memory_operand() => Some(instruction.memory_displacement64()),
        Code::Mov_r32_imm32 | Code::Mov_rm64_imm32 | Code::Mov_r64_imm64 => Some(instruction.immediate(1)),
        _ => None,
    })
}

/// The table slot through which the PLT stub at `address` jumps.
///
/// Position-independent 32-bit stubs address it from `got`, which they hold in EBX.
pub fn stub_slot(stub: &[u8], address: u64, mode: Mode, got: u64) -> Option<u64> {
    // A stub with a retpoline loads the slot first.
    let is_load = |instruction: &Instruction| instruction.code() == Code::Mov_r64_rm64;
    let jump = Decoder::with_ip(mode.bits(), stub, address, DecoderOptions::NONE)
        .into_iter()
        .find(|instruction| instruction.flow_control() != FlowControl::Next || is_load(instruction))?;
    let displacement = jump.memory_displacement64();
    match jump.code() {
        Code::Jmp_rm64 | Code::Mov_r64_rm64 if jump.is_ip_rel_memory_operand() => Some(displacement),
        Code::Jmp_rm32 if jump.memory_base() == Register::EBX => Some(u64::from(got.wrapping_add(displacement) as u32)),
        Code::Jmp_rm32 => Some(displacement),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_follow_what_the_trace_needs() {
        let cases: [(&[u8], Class, i32); 23] = [
            (&[0xf3, 0xa4], Class::Plain, 0),             // rep movsb
            (&[0x0f, 0x0b], Class::Plain, 0),             // ud2
            (&[0xc7, 0xf8, 9, 0, 0, 0], Class::Plain, 0), // xbegin
            (&[0x75, 0xfe], Class::Conditional, -2),
            (&[0xe2, 0x10], Class::Conditional, 16), // loop
            (&[0xe3, 0x01], Class::Conditional, 1),  // jrcxz
            (&[0xeb, 0x05], Class::Jump, 5),
            (&[0xe8, 0xf0, 0xff, 0xff, 0xff], Class::Call, -16),
            (&[0xe8, 0, 0, 0, 0], Class::CallNext, 0),
            (&[0xff, 0xe0], Class::IndirectJump, 0),
            (&[0xff, 0xd0], Class::IndirectCall, 0),
            (&[0xc2, 8, 0], Class::Return, 0),
            (&[0x0f, 0x05], Class::SystemCall, 0),
            (&[0x48, 0x0f, 0x07], Class::SystemReturn, 0),       // sysret
            (&[0x48, 0xcf], Class::SystemReturn, 0),             // iret
            (&[0xf2, 0x0f, 0x01, 0xca], Class::SystemReturn, 0), // erets
            (&[0xf3, 0x0f, 0x01, 0xca], Class::SystemReturn, 0), // eretu
            (&[0xf3, 0x0f, 0x01, 0xec], Class::SystemReturn, 0), // uiret
            (&[0x0f, 0x01, 0xca], Class::Plain, 0),              // clac
            (&[0x0f, 0x01, 0xc3], Class::VmEntry, 0),
            (&[0x0f, 0x22, 0xdf], Class::PageSwitch, 0),
            (&[0xd5, 0x00, 0xa1, 1, 2, 3, 4, 5, 6, 7, 8], Class::IndirectJump, 0), // jmpabs
            (&[0xcb], Class::Far, 0),                                              // retf
        ];
        for (bytes, class, displacement) in cases {
            let insn = Reader::new(bytes, Mode::Bits64).read().unwrap();
            assert_eq!((insn.class, insn.displacement), (class, displacement), "{bytes:x?}");
            assert_eq!(usize::from(insn.length), bytes.len());
        }
    }

    #[test]
    fn a_cut_instruction_is_not_an_unknown_one() {
        let read = |bytes| Reader::new(bytes, Mode::Bits64).read().unwrap_err();
        assert_eq!(read(&[0xe8, 0]), Undecodable::OutOfBytes);
        assert_eq!(read(&[0x06, 0x90, 0x90, 0x90]), Undecodable::Unknown);
    }
}
