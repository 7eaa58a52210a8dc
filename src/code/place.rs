//! Names a point in the code, wherever that is loaded: its function, and the privilege at which it ran.

use serde::Serialize;

/// The privilege at which code ran.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Space {
    /// A program's own code.
    User,
    /// The kernel's code.
    Kernel,
    /// A guest's code in the lower half of its addresses.
    GuestUser,
    /// A guest's code in the upper half.
    GuestKernel,
}

impl Space {
    pub(crate) const ALL: [Space; 4] = [Space::User, Space::Kernel, Space::GuestUser, Space::GuestKernel];

    pub(crate) fn of(is_kernel: bool, is_guest: bool) -> Space {
        Space::ALL[usize::from(is_kernel) + 2 * usize::from(is_guest)]
    }

    pub(crate) fn is_kernel(self) -> bool {
        matches!(self, Space::Kernel | Space::GuestKernel)
    }

    pub(crate) fn is_guest(self) -> bool {
        matches!(self, Space::GuestUser | Space::GuestKernel)
    }

    /// The name in JSON.
    pub fn name(self) -> &'static str {
        ["user", "kernel", "guest-user", "guest-kernel"][self as usize]
    }

    /// What flame graph tools expect after the name of a frame.
    pub(crate) fn suffix(self) -> &'static str {
        ["", "_[k]", "_[g]", "_[g]"][self as usize]
    }
}

/// Tells functions apart within one stream. Ids are handed out as objects are loaded, so their
/// order means nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FunctionId(pub u32);

impl FunctionId {
    /// The low bits of an id number the function. The two above them are its [`Space`].
    pub(super) const INDEX_BITS: u32 = 24;

    /// Above the space: the id is not that of any code, but of a function that was inlined.
    const INLINED: u32 = 1 << (FunctionId::INDEX_BITS + 2);

    pub(super) fn inlined(index: usize, space: Space) -> Option<FunctionId> {
        let id = FunctionId(index as u32).in_space(space);
        (id.index() as usize == index).then_some(FunctionId(id.0 | FunctionId::INLINED))
    }

    pub fn is_inlined(self) -> bool {
        self.0 & FunctionId::INLINED != 0
    }

    /// The same code is another function in each space.
    pub fn in_space(self, space: Space) -> FunctionId {
        FunctionId(self.index() | (space as u32) << FunctionId::INDEX_BITS)
    }

    pub fn space(self) -> Space {
        Space::ALL[(self.0 >> FunctionId::INDEX_BITS) as usize % 4]
    }

    pub fn index(self) -> u32 {
        self.0 & ((1 << FunctionId::INDEX_BITS) - 1)
    }
}

/// Instructions that follow one another, by their offset in a function. One without any stands for a call site.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CodeSite {
    pub offset: u32,
    pub instructions: u8,
}

impl CodeSite {
    /// `offset` may be that of any byte of the instruction.
    pub fn call_site(offset: u32) -> CodeSite {
        CodeSite { offset, instructions: 0 }
    }
}

/// A point in the code, wherever it is loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Place {
    pub function: FunctionId,
    /// Bytes from the function's start. It wraps round in the padding before a kernel function.
    pub offset: u32,
}

impl Place {
    pub fn signed_offset(self) -> i64 {
        (self.offset as i32).into()
    }

    /// Some mitigations have calls land in the padding.
    pub fn is_entry(self) -> bool {
        self.signed_offset() <= 0
    }
}
