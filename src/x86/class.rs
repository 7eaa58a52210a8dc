//! What an instruction does to the flow.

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
    /// A direct call that is never returned from, made only to steer the processor's speculation.
    CallOver,
    IndirectJump,
    IndirectCall,
    Return,
    /// A far jump, call or return.
    Far,
    /// A system call or a software interrupt.
    SystemCall,
    /// The way back from a system call or an interrupt.
    SystemReturn,
    VmEntry,
    /// A write to CR3. It goes on to the next instruction, perhaps in another address space.
    PageSwitch,
}

impl Class {
    /// Whether it always produces a TIP. A return does not count, since it may be compressed to a TNT bit.
    pub fn is_indirect(self) -> bool {
        use Class::*;
        matches!(self, IndirectJump | IndirectCall | Far | SystemCall | SystemReturn | VmEntry)
    }
}
