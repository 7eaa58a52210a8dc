//! Runs one block: to its end, or to the instruction at which an event strikes.

use super::{State, Walk, Way};
use crate::code::{CodeSite, Go, Role, Space};
use crate::flow::blocks::{BlockId, Blocks, Exit};
use crate::flow::loss::Loss;
use crate::flow::sink::{Arrival, KernelEntryKind, Sink};
use crate::pt::clock::Stamp;
use crate::pt::scan::{Position, TraceEvent};
use crate::x86::{Class, Undecodable};

impl Walk {
    pub(super) fn walk_block(&mut self, id: BlockId, blocks: &mut Blocks, sink: &mut impl Sink) {
        if blocks[id].role == Role::Switch && self.is_switch_unrecorded() {
            return self.lose(Loss::NoImage(Space::GuestKernel), blocks, sink);
        }
        let is_patched = blocks[id].exit == Exit::Patched;
        let id = if is_patched { blocks.variant(id, self.reader.now()) } else { id };
        let due = self.reader.due_event();
        if let Some((event, stamp)) = due
            && self.stop_in_block(id, event, stamp, blocks, sink)
        {
            return;
        }
        let block = blocks[id];
        let class = match block.exit {
            Exit::By(class) if !block.is_endless && !is_patched => class,
            // A loop that needs no packet can still be left by the event that is due, or by a patch.
            Exit::By(class) if (is_patched || due.is_some()) && self.reader.may_idle() => class,
            Exit::Undecodable(why) => {
                let (path, offset) = blocks.origin(id);
                let is_unknown = why == Undecodable::Unknown;
                let loss = if is_unknown { Loss::UnknownInstruction(path, offset) } else { Loss::NoBytes(path) };
                return self.lose(loss, blocks, sink);
            }
            Exit::Unsettled => return self.lose(Loss::Rewritten(blocks.origin(id).0), blocks, sink),
            _ => return self.lose_to_mismatch(id, blocks, sink),
        };
        let Some(way) = self.choose_way(id, class, blocks) else { return self.handle_mismatch(id, blocks, sink) };
        self.execute(id, block.length.into(), block.instructions, self.reader.stamp(), blocks, sink);
        if class == Class::SystemCall {
            self.report_kernel_entry(
                KernelEntryKind::SystemCall,
                id,
                block.length - u16::from(block.last_length),
                blocks,
                sink,
            );
        }
        self.follow(id, class, way, blocks, sink);
        if block.role == Role::Switch && self.running.timeslice().is_ours {
            self.lose(Loss::Ours, blocks, sink);
        }
    }

    /// If `event` strikes in block `id`, runs the block up to there and handles the event. False if it does not.
    fn stop_in_block(
        &mut self,
        id: BlockId,
        event: TraceEvent,
        stamp: Stamp,
        blocks: &mut Blocks,
        sink: &mut impl Sink,
    ) -> bool {
        let start = self.running.address(id, blocks);
        let (stop, stamp) = match event {
            // These belong to a branch.
            TraceEvent::Stop { .. } | TraceEvent::Far(_) => return false,
            TraceEvent::NonBranch(packet) => return self.reach_non_branch(id, packet, stamp, blocks, sink),
            TraceEvent::Async { from, .. } | TraceEvent::Sync(Some(Position { address: from, .. })) => {
                (self.undisplaced(from), stamp)
            }
            // These have no address, so nothing says that any of the block ran.
            TraceEvent::Start(_)
            | TraceEvent::Sync(None)
            | TraceEvent::Overflow
            | TraceEvent::Corrupt
            | TraceEvent::Cut
            | TraceEvent::End => (start, self.reader.stamp()),
        };
        let block = blocks[id];
        let errata = self.piece.rules.dialect.errata;
        let before_last = u64::from(block.length - u16::from(block.last_length));
        let mut length = stop.0.wrapping_sub(start.0);
        match (event, block.exit) {
            // The FUP is spurious: the VM entry ran, and turned tracing off.
            (TraceEvent::Async { to: None, .. }, Exit::By(Class::VmEntry))
                if errata.skd022 && length == before_last =>
            {
                self.reader.take_item();
                self.execute(id, block.length.into(), block.instructions, stamp, blocks, sink);
                self.follow(id, Class::VmEntry, Way::Off(None), blocks, sink);
                return true;
            }
            // The FUP points past an indirect branch that has not run.
            (TraceEvent::Async { .. }, Exit::By(class))
                if errata.late_fup && class.is_indirect() && length == u64::from(block.length) =>
            {
                length = before_last;
            }
            _ => {}
        }
        let Some(instructions) = blocks.instructions_before(id, length) else { return false };
        let is_within = matches!(event, TraceEvent::Async { .. } | TraceEvent::Sync(Some(_)));
        // A PTWRITE in the loop has a packet for each round.
        if block.is_endless && is_within && !self.reader.is_after_ptwrite() {
            sink.uncounted_loop();
        }
        self.execute(id, length as usize, instructions, stamp, blocks, sink);
        let reached = start.plus(length);
        self.state = State::Paused(self.running.locate(reached, blocks).unwrap_or(id));
        if matches!(event, TraceEvent::Async { is_abort: false, .. }) {
            self.report_kernel_entry(KernelEntryKind::Interrupt, id, length as u16, blocks, sink);
        }
        self.handle_event(Some(self.running.at(reached)), blocks, sink);
        true
    }

    /// The first `length` bytes of `id` ran, which are so many `instructions`.
    pub(super) fn execute<S: Sink>(
        &mut self,
        id: BlockId,
        length: usize,
        instructions: u8,
        now: Stamp,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        match blocks[id].role {
            Role::SwitchOut | Role::Switch if self.running.guest().is_some() => {
                self.schedule_in_guest(id, instructions != 0, blocks, sink);
            }
            // The kernel begins a new switch, so the one for which the timeslice was picked early is over.
            Role::SwitchOut => self.running.set_awaits_switch_to(false),
            Role::Switch if instructions != 0 => self.switch_thread(id, blocks, sink),
            Role::Go(Go::Mcall | Go::Preempt) if instructions != 0 => {
                self.close_run(Some(id), blocks, sink);
                self.open_run(Arrival::Yield, id, blocks, sink);
            }
            _ => {}
        }
        if instructions != 0 {
            self.list_executed(id, length, now.time, blocks, sink);
            self.count_executed::<S>(id, length, instructions, now.time, blocks);
        }
        if blocks.function(id).has_sites {
            let offset = blocks[id].place.offset;
            // A whole block ends with its branch, and a part just before the instruction that was interrupted.
            let is_whole = instructions != 0 && instructions == blocks[id].instructions;
            let exit = CodeSite::call_site(offset.wrapping_add(length as u32 - u32::from(is_whole)));
            sink.retire_site(CodeSite { offset, instructions }, exit, now);
        } else {
            sink.retire(instructions.into(), now);
        }
    }
}
