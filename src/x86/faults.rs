//! Which instructions can raise which exceptions.

use iced_x86::{Decoder, DecoderOptions, EncodingKind, InstructionInfoFactory, Mnemonic, OpAccess, UsedMemory};

use super::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// #PF, #GP, #SS or #AC.
    Access,
    /// #DE. Floating-point exceptions are masked as a rule.
    Arithmetic,
    /// #UD.
    Opcode,
    /// #BP or #DB.
    Breakpoint,
}

/// Whether the instruction that `bytes` start with can raise `fault` in user code. Bytes that are none can raise any.
pub fn can_raise(fault: Fault, bytes: &[u8], mode: Mode) -> bool {
    let instruction = Decoder::new(mode.bits(), bytes, DecoderOptions::NONE).decode();
    instruction.is_invalid()
        || match (fault, instruction.mnemonic()) {
            (Fault::Access, _) => {
                // A program can always read its own image.
                let can_fail =
                    |used: &UsedMemory| !instruction.is_ip_rel_memory_operand() || used.access() != OpAccess::Read;
                instruction.is_privileged()
                    || InstructionInfoFactory::new().info(&instruction).used_memory().iter().any(can_fail)
            }
            (Fault::Arithmetic, mnemonic) => matches!(mnemonic, Mnemonic::Div | Mnemonic::Idiv),
            (Fault::Opcode, Mnemonic::Ud0 | Mnemonic::Ud1 | Mnemonic::Ud2) => true,
            // A processor may lack AVX-512, and seldom anything older.
            (Fault::Opcode, _) => instruction.encoding() == EncodingKind::EVEX,
            (Fault::Breakpoint, mnemonic) => matches!(mnemonic, Mnemonic::Int3 | Mnemonic::Int1 | Mnemonic::Int),
        }
}
