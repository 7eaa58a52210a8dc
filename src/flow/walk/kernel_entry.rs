//! How user code is left for the kernel, which is all that a trace shows of a crash.

use super::{State, Walk};
use crate::code::{Place, Space};
use crate::flow::blocks::{BlockId, Blocks};
use crate::flow::loss::Loss;
use crate::flow::sink::{Arrival, KernelEntry, KernelEntryKind, Sink};
use crate::pt::scan::TraceEvent;
use crate::units::Address;
use crate::x86::Class;

impl Walk {
    /// The thread leaves block `id` at the instruction that starts `into` bytes into it.
    #[inline]
    pub(super) fn report_kernel_entry(
        &self,
        kind: KernelEntryKind,
        id: BlockId,
        into: u16,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        let place = place_in(id, into, blocks);
        if place.function.space() == Space::User {
            sink.enter_kernel(KernelEntry { kind, address: self.running.address(id, blocks).plus(into.into()), place });
        }
    }

    /// Whether `loss` is none, since the fetch at `to` has faulted and so nothing ran there. If code does run there
    /// after the fault, that is a loss then.
    pub(super) fn is_nowhere(&self, loss: &Loss, to: Address) -> bool {
        matches!(loss, Loss::Unmapped(_, Space::User))
            && matches!(self.reader.due_event(), Some((TraceEvent::Async { from, is_abort: false, .. }, _)) if from == to)
    }

    /// The thread stays in the frame of the branch that ends `from`, since it has come to no other.
    #[cold]
    pub(super) fn branch_to_nowhere(
        &mut self,
        from: BlockId,
        class: Class,
        to: Address,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) {
        // The processor has dropped its return address all the same.
        if class == Class::Return {
            self.close_run(Some(from), blocks, sink);
            self.returns.pop_before_run();
            self.open_run(Arrival::Resume, from, blocks, sink);
        }
        let place = place_in(from, blocks[from].length - u16::from(blocks[from].last_length), blocks);
        sink.enter_kernel(KernelEntry { kind: KernelEntryKind::Nowhere, address: to, place });
        self.state = State::Paused(from);
        self.handle_event(Some(self.running.at(to)), blocks, sink);
    }
}

fn place_in(id: BlockId, into: u16, blocks: &Blocks) -> Place {
    Place { offset: blocks[id].place.offset.wrapping_add(into.into()), ..blocks[id].place }
}
