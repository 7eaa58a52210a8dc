//! What is counted for each calling context.

use crate::units::Ticks;

/// What ran in a context itself, without its callees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub instructions: u64,
    pub calls: u64,
    pub ticks: Ticks,
    pub cycles: u64,
    /// The time that passed while nothing of its thread was traced, as in a system call or a sleep.
    pub untraced: Ticks,
}

impl Counts {
    pub fn add(&mut self, more: Counts) {
        self.instructions += more.instructions;
        self.calls += more.calls;
        self.ticks += more.ticks;
        self.cycles = self.cycles.saturating_add(more.cycles);
        self.untraced += more.untraced;
    }

    pub fn elapsed(self) -> Ticks {
        self.ticks + self.untraced
    }

    /// Takes out `part` in `whole` of all but the calls. A whole of zero gives up everything.
    pub fn take_share(&mut self, part: u8, whole: u8) -> Counts {
        let take = |all: &mut u64| {
            let share =
                (u128::from(*all) * u128::from(part)).checked_div(whole.into()).map_or(*all, |share| share as u64);
            *all -= share;
            share
        };
        let ticks = Ticks(take(&mut self.ticks.0));
        let untraced = Ticks(take(&mut self.untraced.0));
        Counts { instructions: take(&mut self.instructions), calls: 0, ticks, cycles: take(&mut self.cycles), untraced }
    }
}
