//! The code that has been generated for one set of blocks, with the machine that runs it.

use std::io;

use rustc_hash::FxHashMap;

use super::compiler::{Compiled, Compiler};
use super::native::Machine;
use crate::flow::blocks::{Blocks, IpContext, Times};

#[derive(Debug)]
pub(super) struct Program {
    pub machine: Machine,
    pub compiled: Compiled,
    /// Numbers the address spaces among the machine's targets.
    pub contexts: FxHashMap<IpContext, usize>,
    /// Takes the counts of flow that is not to be counted.
    pub spare_counts: Vec<Times>,
}

impl Program {
    pub fn new(blocks: &Blocks, code_bytes: usize) -> io::Result<Program> {
        let (machine, compiled) = (Machine::new(code_bytes)?, Compiled::new(blocks.counts.is_some()));
        Ok(Program { machine, compiled, contexts: FxHashMap::default(), spare_counts: Vec::new() })
    }

    #[inline]
    pub fn compiler<'a>(&'a mut self, blocks: &'a mut Blocks) -> Compiler<'a> {
        Compiler { compiled: &mut self.compiled, code: &mut self.machine.code, blocks }
    }
}
