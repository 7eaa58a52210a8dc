//! What a catalog keeps of the DWARF that it has read.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::function::Function;
use crate::code::lines::{Lines, SourceLine};
use crate::code::object::ObjectId;
use crate::code::place::{CodeSite, FunctionId, Space};

/// One of the functions that an instruction is part of, and where it is in that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Level {
    pub function: FunctionId,
    pub line: Option<SourceLine>,
}

/// Rows of instructions, each with its levels and its length.
pub(super) type Rows = Arc<[(Vec<Level>, u8)]>;

#[derive(Debug, Default)]
pub(super) struct Sources {
    pub(super) lines: FxHashMap<ObjectId, Option<Lines>>,
    /// By the index of their ids. All copies of one name in one object are one function.
    pub inlined: Vec<Arc<Function>>,
    pub(super) inlined_ids: FxHashMap<(ObjectId, Space, Arc<str>), FunctionId>,
    pub(super) sites: FxHashMap<(FunctionId, CodeSite), Rows>,
}

impl Sources {
    pub fn release(&mut self, is_kept: impl Fn(ObjectId) -> bool) {
        self.lines.retain(|&id, _| is_kept(id));
        self.sites.clear();
    }
}
