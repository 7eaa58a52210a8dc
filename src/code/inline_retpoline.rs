//! The retpolines that GCC puts within a function, under `-mindirect-branch=thunk-inline`.
//!
//! ```text
//!     jmp 2f              only for a call
//! 1:  call 3f
//!     pause; lfence; jmp  catches speculation
//! 3:  mov %rax,(%rsp)
//!     ret
//! 2:  call 1b             only for a call
//! ```
//!
//! The RET is taken for the indirect jump or call that all this stands for, and the CALLs for jumps.

use super::image::Image;
use super::role::Role;
use crate::units::FileOffset;
use crate::x86::{self, Class};

impl Image {
    /// What the instruction `at` is taken for, if it is the RET of an inline retpoline or the CALL after that.
    pub fn class_in_inline_retpoline(&self, at: FileOffset, class: Class) -> Option<Class> {
        let ret = match class {
            Class::Return => at.0,
            Class::Call => at.0.checked_sub(1)?,
            _ => return None,
        };
        let code = self.text(FileOffset(ret.checked_sub(11)?))?.bytes;
        let (before, [0xc3, after @ ..]) = code.split_first_chunk()? else { return None };
        if !x86::ends_inline_retpoline(before) || self.text(at)?.role == Role::Thunk {
            return None;
        }
        match (class, x86::calls_inline_retpoline(after)) {
            (Class::Return, true) => Some(Class::IndirectCall),
            (Class::Return, false) => Some(Class::IndirectJump),
            (_, is_its_call) => is_its_call.then_some(Class::CallOver),
        }
    }
}
