//! Evenly spaced instants. The calls that are open at one of them are all that a timeline of that fineness can draw.

use crate::units::{Ticks, Tsc};

/// Its lines are a power of two apart, so each line of a coarser grid is one of a finer grid too.
/// A *cell* is the time from one line up to the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Grid {
    shift: u32,
}

impl Grid {
    const MAX_SHIFT: u32 = 62;

    /// The finest whose cells are no shorter than `step`.
    pub fn of(step: Ticks) -> Grid {
        Grid { shift: step.0.min(1 << Grid::MAX_SHIFT).next_power_of_two().ilog2() }
    }

    pub fn step(self) -> Ticks {
        Ticks(1 << self.shift)
    }

    pub fn coarser(self) -> Grid {
        Grid { shift: Grid::MAX_SHIFT.min(self.shift + 1) }
    }

    #[inline]
    pub fn cell(self, time: Tsc) -> u64 {
        time.get() >> self.shift
    }

    pub fn is_crossed(self, start: Tsc, end: Tsc) -> bool {
        self.cell(start) != self.cell(end)
    }

    /// The line at `time`, or the last one before it.
    pub fn line_before(self, time: Tsc) -> Tsc {
        Tsc::order(Tsc::new(self.cell(time) << self.shift))
    }

    pub fn line_after(self, time: Tsc) -> Tsc {
        Tsc::new((self.cell(time) << self.shift).wrapping_add(self.step().0)).unwrap_or(Tsc::NEVER)
    }
}
