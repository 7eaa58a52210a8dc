//! What the width of a stack stands for, in a flame graph or a profile for pprof.

use crate::pt::clock::Conversion;
use crate::stacks::Counts;

use super::stack_views::StackFrame;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weight {
    Instructions,
    /// Nanoseconds on a CPU, traced or not.
    Cpu(Conversion),
    Elapsed(Conversion),
}

impl Weight {
    /// That of a stack whose innermost frame is `top`, and has `counts`.
    pub fn of(self, top: &StackFrame, counts: Counts) -> u64 {
        match self {
            Weight::Instructions => counts.instructions,
            Weight::Cpu(_) if top.is_off_cpu() => 0,
            Weight::Cpu(clock) | Weight::Elapsed(clock) => clock.span(counts.elapsed()).0,
        }
    }
}
