//! What an instruction does to the flow of control.

use iced_x86::{Code, Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Mnemonic};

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

/// How an instruction passes on control, in the distinctions that a trace makes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Goes on to the next instruction.
    Plain,
    Conditional,
    Jump,
    Call,
    /// A direct call to the next instruction. It reads the instruction pointer and never returns.
    CallNext,
    IndirectJump,
    IndirectCall,
    Return,
    /// A system call, a software interrupt, a far jump, call or return, or a VM entry.
    Far,
}

/// One decoded instruction.
#[derive(Clone, Copy, Debug)]
pub struct Insn {
    pub length: u8,
    pub class: Class,
    /// From the end of the instruction to the target of a direct branch.
    pub displacement: i32,
}

/// Why bytes are not an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Undecodable {
    OutOfBytes,
    Unknown,
}

/// Reads consecutive instructions.
pub struct Reader<'a> {
    decoder: Decoder<'a>,
    instruction: Instruction,
}

impl<'a> Reader<'a> {
    pub fn new(bytes: &'a [u8], mode: Mode) -> Reader<'a> {
        let decoder = Decoder::new(mode.bits(), bytes, DecoderOptions::NONE);
        Reader { decoder, instruction: Instruction::default() }
    }

    pub fn read(&mut self) -> Result<Insn, Undecodable> {
        let instruction = &mut self.instruction;
        self.decoder.decode_out(instruction);
        match self.decoder.last_error() {
            DecoderError::None => {}
            DecoderError::NoMoreBytes => return Err(Undecodable::OutOfBytes),
            _ => return Err(Undecodable::Unknown),
        }
        let displacement = instruction.near_branch_target().wrapping_sub(instruction.next_ip()) as i32;
        let class = match instruction.flow_control() {
            FlowControl::Next | FlowControl::XbeginXabortXend | FlowControl::Exception => Class::Plain,
            FlowControl::ConditionalBranch => Class::Conditional,
            FlowControl::UnconditionalBranch if instruction.is_jmp_short_or_near() => Class::Jump,
            FlowControl::Call if instruction.is_call_near() && displacement == 0 => Class::CallNext,
            FlowControl::Call if instruction.is_call_near() => Class::Call,
            FlowControl::IndirectBranch if instruction.is_jmp_near_indirect() => Class::IndirectJump,
            FlowControl::IndirectCall if instruction.is_call_near_indirect() => Class::IndirectCall,
            FlowControl::Return if instruction.mnemonic() == Mnemonic::Ret => Class::Return,
            _ => Class::Far,
        };
        let direct = matches!(class, Class::Conditional | Class::Jump | Class::Call);
        let displacement = if direct { displacement } else { 0 };
        Ok(Insn { length: instruction.len() as u8, class, displacement })
    }
}

/// The address of each instruction in `bytes`, which lie at `start`.
pub fn addresses(start: Address, bytes: &[u8], mode: Mode) -> impl Iterator<Item = Address> {
    let (mut reader, mut next) = (Reader::new(bytes, mode), start);
    std::iter::from_fn(move || {
        let after = next.plus(reader.read().ok()?.length.into());
        Some(std::mem::replace(&mut next, after))
    })
}

/// The table slot through which the PLT stub at `address` jumps.
///
/// Position-independent 32-bit stubs address it from `got`, which they hold in EBX.
pub fn stub_slot(stub: &[u8], address: u64, mode: Mode, got: u64) -> Option<u64> {
    let jump = Decoder::with_ip(mode.bits(), stub, address, DecoderOptions::NONE)
        .into_iter()
        .find(|instruction| instruction.flow_control() != FlowControl::Next)?;
    let displacement = jump.memory_displacement64();
    match jump.code() {
        Code::Jmp_rm64 if jump.is_ip_rel_memory_operand() => Some(displacement),
        Code::Jmp_rm32 if jump.memory_base() == iced_x86::Register::EBX => {
            Some(u64::from(got.wrapping_add(displacement) as u32))
        }
        Code::Jmp_rm32 => Some(displacement),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_follow_what_the_trace_needs() {
        let cases: [(&[u8], Class, i32); 14] = [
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
            (&[0x0f, 0x05], Class::Far, 0), // syscall
            (&[0xcb], Class::Far, 0),       // retf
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
