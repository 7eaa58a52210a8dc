//! Matches the branch that ends a block with its packet, and finds the block that it leads to.

use super::{State, Walk, Way};
use crate::flow::blocks::{BlockId, Blocks, Exit};
use crate::flow::sink::{BranchKind, Pause, Sink, Site};
use crate::pt::config::Filter;
use crate::pt::scan::TraceEvent;
use crate::units::Address;
use crate::x86::Class;

/// What is known of a branch's target before it is looked up.
#[derive(Clone, Copy)]
enum Target {
    Block(BlockId),
    Address(Address),
}

impl Walk {
    /// Takes what the branch at the end of `id` needs from the trace. `None` if the trace does not fit it.
    pub(super) fn choose_way(&mut self, id: BlockId, class: Class, blocks: &mut Blocks) -> Option<Way> {
        let due_event = self.reader.due_event().map(|(event, _)| event);
        let way = match (class, self.reader.due_tnt(), due_event) {
            (Class::Jump | Class::Call, _, Some(TraceEvent::Stop { to, .. })) if self.leaves_filter(id, to, blocks) => {
                Way::Off(to)
            }
            (Class::PageSwitch, _, Some(TraceEvent::Stop { to: None, after_paging: false })) => Way::Off(None),
            (Class::Jump | Class::Call | Class::CallOver, ..) => return Some(Way::Direct { taken: true }),
            (Class::Plain | Class::CallNext | Class::PageSwitch, ..) => return Some(Way::Direct { taken: false }),
            (Class::Conditional, Some(taken), _) => {
                self.reader.take_tnt();
                return Some(Way::Direct { taken });
            }
            // A return is compressed exactly when a TNT bit comes before the next TIP, and that bit must be set.
            (Class::Return, Some(true), _) => {
                self.reader.take_tnt();
                return Some(Way::Compressed);
            }
            (Class::Return, Some(false), _) => return None,
            (_, _, Some(TraceEvent::Stop { to, .. })) => Way::Off(to),
            (Class::Conditional, ..) => return None,
            (_, _, Some(TraceEvent::Far(position))) => Way::Tip(position),
            // TNT bits may come first: the processor can defer a TIP until after those of later branches.
            _ => Way::Tip(self.running.at(self.reader.next_tip()?)),
        };
        self.reader.take_item();
        Some(way)
    }

    /// Whether the direct branch that ends `id` is what left the address filters, given a TIP.PGD to `to`.
    fn leaves_filter(&self, id: BlockId, to: Option<Address>, blocks: &mut Blocks) -> bool {
        let target = blocks.successor(id, true);
        let target = self.running.address(target, blocks);
        if let Some(to) = to {
            return to == target;
        }
        // With erratum SKL014 the TIP.PGD has no address, and only the filters tell.
        let mapping = || self.running.view().half(target.is_kernel()).mapping(target);
        let holds_target = |filter: &Filter| match &filter.path {
            None => filter.range.contains(&target.0),
            Some(path) => mapping()
                .is_some_and(|mapping| **path == *mapping.path && filter.range.contains(&mapping.offset_of(target).0)),
        };
        let rules = &self.piece.rules;
        rules.dialect.errata.skl014 && !rules.filters.is_empty() && !rules.filters.iter().any(holds_target)
    }

    /// The trace does not fit the branch at the end of `id`.
    pub(super) fn handle_mismatch(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        match self.reader.next_event().map(|(event, _)| event) {
            // The branch's TIP was deferred, and then lost with the rest. The event says why.
            Some(TraceEvent::Overflow | TraceEvent::Corrupt | TraceEvent::End)
                if blocks[id].exit != Exit::By(Class::Return) =>
            {
                self.reader.skip_tnt();
            }
            // The packet's instruction was never reached, which takes nothing away from the flow.
            Some(TraceEvent::NonBranch(_)) if self.reader.due_event().is_some() => {
                self.handle_event(None, blocks, sink);
            }
            // With erratum BDM64, the branch before a transaction's abort may be reported wrongly.
            Some(TraceEvent::Async { is_abort: true, .. }) if self.piece.rules.dialect.errata.bdm64 => {
                self.reader.skip_tnt();
                self.state = State::Paused(id);
                self.handle_event(None, blocks, sink);
            }
            _ => self.lose_to_mismatch(id, blocks, sink),
        }
    }

    /// Goes the `way` of the branch that ends `from`.
    pub(super) fn follow<S: Sink>(&mut self, from: BlockId, class: Class, way: Way, blocks: &mut Blocks, sink: &mut S) {
        let falls_through = matches!(way, Way::Direct { taken: false });
        let is_listed = S::LISTS && (class == Class::CallNext || !falls_through);
        if class == Class::Conditional && !falls_through {
            self.count_taken::<S>(from, blocks);
        }
        let target = match way {
            Way::Direct { taken } => {
                let next = blocks.successor(from, taken);
                // Objects can jump to each other for ever without a packet, which no block of either shows.
                if blocks[next].exit == Exit::Outside && !self.reader.may_idle() {
                    return self.lose_to_mismatch(from, blocks, sink);
                }
                self.target_of(next, blocks)
            }
            Way::Compressed => match (self.returns.latest_in_run(), self.returns.latest_before_run()) {
                (Some(back), _) => self.target_of(back, blocks),
                (None, Some(address)) => Target::Address(address),
                (None, None) => return self.lose_to_unseen_call(from, blocks, sink),
            },
            Way::Tip(position) => {
                if matches!(class, Class::SystemCall | Class::SystemReturn) || position.guest != self.running.guest() {
                    return self.far_transfer(from, class, position, blocks, sink);
                }
                self.running.move_to(position);
                Target::Address(position.address)
            }
            Way::Off(to) => return self.leave_traced_code(from, class, to, blocks, sink),
        };
        let found = match target {
            Target::Block(id) => Ok(id),
            Target::Address(address) => self.locate_target(address, blocks),
        };
        if is_listed {
            let address = match target {
                Target::Block(id) => self.running.address(id, blocks),
                Target::Address(address) => address,
            };
            let to = Site { address, place: found.as_ref().ok().map(|&to| blocks[to].place) };
            self.list_branch(BranchKind::Instruction(class), Some(self.last_site(from, blocks)), Some(to), sink);
        }
        match found {
            Ok(to) => self.transfer(from, class, to, blocks, sink),
            Err(loss) => match target {
                Target::Address(to) if self.is_nowhere(&loss, to) => {
                    self.branch_to_nowhere(from, class, to, blocks, sink)
                }
                _ => self.lose(loss, blocks, sink),
            },
        }
    }

    /// A block outside its object only stands for an address.
    #[inline]
    fn target_of(&self, id: BlockId, blocks: &mut Blocks) -> Target {
        match blocks[id].exit {
            Exit::Outside => Target::Address(self.running.address(id, blocks)),
            _ => Target::Block(id),
        }
    }

    /// The branch that ends `from` turned tracing off.
    fn leave_traced_code<S: Sink>(
        &mut self,
        from: BlockId,
        class: Class,
        to: Option<Address>,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        if S::LISTS {
            let to = to.map(|address| Site { address, place: None });
            self.list_branch(BranchKind::Instruction(class), Some(self.last_site(from, blocks)), to, sink);
        }
        if matches!(class, Class::Return | Class::SystemReturn) {
            if class == Class::Return && self.returns.pop_if(|call| !call.is_system).is_some() {
                sink.back();
            }
            sink.pause(Pause::Return);
            self.close_run(None, blocks, sink);
        } else {
            sink.pause(if class == Class::SystemCall { Pause::SystemCall } else { Pause::Filtered });
            self.state = State::Paused(blocks.successor(from, false));
        }
    }
}
