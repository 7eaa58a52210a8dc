//! Flow at an address whose code is not what ran: an instruction that a uprobe or a debugger steps out of line, or a
//! guest's code in a trace that cannot tell a guest from its host.

use super::Walk;
use super::state::Displaced;
use crate::code::View;
use crate::flow::blocks::Blocks;
use crate::flow::loss::Loss;
use crate::pt::scan::{Cursor, Position, TraceEvent};
use crate::stream::Map;
use crate::units::Address;
use crate::x86::Reader;

/// The kernel gives each instruction that it steps for a uprobe a slot of this size.
const SLOT_SIZE: u64 = 128;

impl Walk {
    /// Where the instruction at `address` really is.
    #[inline]
    pub(super) fn undisplaced(&self, address: Address) -> Address {
        match self.displaced {
            Some(Displaced { slot, origin }) if address.0.wrapping_sub(slot.0) < SLOT_SIZE => {
                origin.plus(address.0 - slot.0)
            }
            _ => address,
        }
    }

    /// The thread of `timeslice` is about to be followed from `position`. Returns where in its code that is, or why
    /// not.
    pub(super) fn own_position(
        &mut self,
        position: Position,
        timeslice: usize,
        blocks: &mut Blocks,
    ) -> Result<Position, Loss> {
        let thread = &self.piece.schedule[timeslice];
        let Some(mapping) = thread.space.mapping(position.address).filter(|_| position.guest.is_none()) else {
            let may_be_guest = thread.space.holds_vm() && !self.piece.rules.traces_kernel;
            return if may_be_guest { Err(Loss::MaybeGuest) } else { Ok(position) };
        };
        if mapping.path.as_os_str() == Map::UPROBES {
            let slot = Address(position.address.0 / SLOT_SIZE * SLOT_SIZE);
            // The first slot holds the trampoline of return probes.
            let origin = (slot != mapping.remainder().start)
                .then(|| self.origin_of_slot(position.moved_to(slot), timeslice, blocks));
            let origin = origin.flatten().ok_or(Loss::Uprobe)?;
            self.displaced = Some(Displaced { slot, origin });
            return Ok(position.moved_to(self.undisplaced(position.address)));
        }
        let loss = if mapping.has_gdb_slot_at(position.address) {
            Loss::Breakpoint
        } else if thread.space.holds_vm()
            && !self.piece.rules.traces_kernel
            && !mapping.follows_syscall(position.address)
        {
            Loss::MaybeGuest
        } else {
            return Ok(position);
        };
        let has_stopped_there = self.stop_of(timeslice, blocks).is_some_and(|stopped| stopped.at == position.address);
        if has_stopped_there { Ok(position) } else { Err(loss) }
    }

    /// The thread has trapped at the probed instruction. After a step that does not branch, it goes on behind that.
    fn origin_of_slot(&self, slot: Position, timeslice: usize, blocks: &mut Blocks) -> Option<Address> {
        let period = self.reader.period();
        let Cursor { bit, item } = self.reader.cursor();
        let event = |ahead: u32| Some(period.event(period.item(Cursor { bit, item: item + ahead })?)?.0);
        // An interrupt can come before the step, and the thread then starts in the slot again.
        let is_retried = |ahead: &u32| {
            matches!((event(*ahead), event(ahead + 1)), (Some(TraceEvent::Async { from, .. }), Some(TraceEvent::Start(again)))
                if from == slot.address && again.address == from)
        };
        let ahead = (0..).step_by(2).find(|ahead| !is_retried(ahead))?;
        let stepped = match event(ahead).filter(|_| self.reader.due_event().is_some()) {
            Some(TraceEvent::Async { from, .. }) => Some(from.0.wrapping_sub(slot.address.0)),
            _ => None,
        };
        let stepped = stepped.filter(|length| (1..SLOT_SIZE).contains(length));
        let by_next = match (stepped, event(ahead + 1)) {
            (Some(length), Some(TraceEvent::Start(next))) => Some(Address(next.address.0.wrapping_sub(length))),
            _ => None,
        };
        let thread = &self.piece.schedule[timeslice];
        let view = View { user: &thread.space, kernel: &thread.kernel };
        let by_trap = self.stop_of(timeslice, blocks).map(|stopped| stopped.at);
        by_trap.into_iter().chain(by_next).find(|&origin| {
            let first = blocks
                .find(slot.moved_to(origin), view)
                .and_then(|id| Reader::new(blocks.bytes(id), slot.mode).read().ok());
            first.is_some_and(|first| stepped.is_none_or(|length| length == u64::from(first.length)))
        })
    }
}
