//! What instructions do to the stack pointer, as far as it takes to tell an ordinary return from a switch of stacks.

use iced_x86::{Instruction, Mnemonic, Register};

use super::Class;

/// In order of how likely it is to lead to another stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StackUse {
    None,
    Push,
    /// It moves the stack pointer by a constant.
    Adjust,
    /// It computes the stack pointer from a frame's base, as an epilogue does.
    Leave,
    /// It computes the stack pointer from another register. Epilogues that undo an alignment do that too.
    Derive,
    /// It copies the stack pointer from RBX, where the dynamic linker keeps it while it binds a symbol.
    Restore,
    /// It loads the stack pointer from anywhere else.
    Switch,
}

impl StackUse {
    #[inline]
    pub(super) fn of(instruction: &Instruction) -> StackUse {
        let is_stack_pointer = |register| matches!(register, Register::RSP | Register::ESP);
        match (instruction.mnemonic(), is_stack_pointer(instruction.op0_register())) {
            (Mnemonic::Push, _) => StackUse::Push,
            (Mnemonic::Leave, _) => StackUse::Leave,
            (Mnemonic::Pop | Mnemonic::Xchg, true) => StackUse::Switch,
            (Mnemonic::Xchg, _) if is_stack_pointer(instruction.op1_register()) => StackUse::Switch,
            (Mnemonic::Pop | Mnemonic::Popfq | Mnemonic::Popfd, _) => StackUse::Adjust,
            (Mnemonic::Mov, true) => match instruction.op1_register() {
                Register::RBP | Register::EBP => StackUse::Leave,
                Register::RBX | Register::EBX => StackUse::Restore,
                _ => StackUse::Switch,
            },
            (Mnemonic::Lea, true) => match instruction.memory_base() {
                Register::RBP | Register::EBP => StackUse::Leave,
                Register::RSP | Register::ESP => StackUse::Adjust,
                _ => StackUse::Derive,
            },
            (Mnemonic::Add | Mnemonic::Sub, true) => StackUse::Adjust,
            _ => StackUse::None,
        }
    }
}

/// Whether `code` starts by storing a register on top of the stack, as a retpoline does.
pub fn replaces_return_address(code: &[u8]) -> bool {
    matches!(code, [0x48 | 0x4c, 0x89, modrm, 0x24, ..] | [0x89, modrm, 0x24, ..] if modrm & 0xc7 == 0x04)
}

/// What GCC puts between the CALL of an inline thunk and its target, to catch speculation: PAUSE, LFENCE and a loop.
pub const INLINE_TRAP: [u8; 7] = [0xf3, 0x90, 0x0f, 0xae, 0xe8, 0xeb, 0xf9];

/// Whether the RET that follows `before` is that of an inline retpoline.
pub fn ends_inline_retpoline(before: &[u8; 11]) -> bool {
    let is_store = |code: &[u8]| code.starts_with(&INLINE_TRAP) && replaces_return_address(&code[INLINE_TRAP.len()..]);
    // The store has no REX prefix in 32-bit code.
    (is_store(before) && before[7] != 0x89) || is_store(&before[1..])
}

/// Whether `code` starts with the CALL that GCC puts after an inline retpoline's RET, to make an indirect call of it.
pub fn calls_inline_retpoline(code: &[u8]) -> bool {
    matches!(code, [0xe8, 0xea | 0xeb, 0xff, 0xff, 0xff, ..])
}

/// The length of that CALL.
pub const INLINE_CALL_LENGTH: u8 = 5;

/// What the instructions of a block so far have left on top of the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StackTop {
    /// Whatever the function has there.
    Own,
    Pushed,
    /// It may be another stack.
    Elsewhere,
}

impl StackTop {
    #[inline]
    pub fn after(self, stack: StackUse) -> StackTop {
        match (self, stack) {
            (_, StackUse::Switch | StackUse::Restore) => StackTop::Elsewhere,
            (_, StackUse::Leave) | (StackTop::Pushed, StackUse::Adjust | StackUse::Derive) => StackTop::Own,
            (StackTop::Own, StackUse::Push) => StackTop::Pushed,
            _ => self,
        }
    }

    /// Whether a branch of `class` from here may do more than return, or jump within a frame.
    #[inline]
    pub fn is_left_by(self, class: Class) -> bool {
        matches!(
            (self, class),
            (StackTop::Pushed, Class::Return) | (StackTop::Elsewhere, Class::Return | Class::IndirectJump)
        )
    }
}
