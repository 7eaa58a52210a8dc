//! Which thread resumes, where MTC packets are rare or missing: the one that is left once the others are ruled out.
//!
//! Many switches can lie between two timestamps then. Their order proves nothing, since a timeslice can be over before
//! any user code has run.

use super::Walk;
use super::whose::{Choice, Fit};
use crate::flow::blocks::Blocks;
use crate::pt::scan::Position;

/// The length of SYSCALL. A system call that is restarted resumes this far before where it stopped.
const SYSCALL_LENGTH: u64 = 2;

impl Walk {
    /// The timeslice in which the flow resumes at `position`. `None` if several threads may, or none.
    pub(super) fn eliminate(&self, choice: Choice, position: Position, blocks: &mut Blocks) -> Option<usize> {
        let mut possible = if choice.is_by_time { Vec::new() } else { self.possible_timeslices(position) };
        if possible.is_empty() {
            return Some(choice.timeslice);
        }
        if !self.have_one_thread(&possible) {
            possible.retain(|&timeslice| self.may_resume(timeslice, position, blocks));
        }
        // The earliest rules out the fewest for what follows.
        let earliest = *possible.first().filter(|_| self.have_one_thread(&possible))?;
        // The thread may have come to new mappings without a switch, as by an exec.
        let until_choice = Vec::from_iter(earliest..=choice.timeslice);
        Some(if self.have_one_thread(&until_choice) { choice.timeslice.max(earliest) } else { earliest })
    }

    fn may_resume(&self, timeslice: usize, position: Position, blocks: &mut Blocks) -> bool {
        let Some(stopped) = self.stop_of(timeslice, blocks) else { return true };
        let mapping = self.piece.schedule[timeslice].space.mapping(stopped.at);
        self.fit(timeslice, position, self.reader.cursor(), blocks) != Fit::No
            || position.address.plus(SYSCALL_LENGTH) == stopped.at
            // A signal's handler can be any function, and the return from it can lead anywhere.
            || self.starts_function(timeslice, position, blocks)
            || mapping.is_none_or(|mapping| mapping.follows_sigreturn(stopped.at))
    }
}
