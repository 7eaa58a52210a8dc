//! Reports instructions, branches and PTWRITEs to a sink that lists them, for the selected threads and time only.

use super::{State, Walk};
use crate::code::Place;
use crate::flow::blocks::{BlockId, Blocks};
use crate::flow::sink::{Branch, BranchKind, Executed, Sink, Site, WhoAndWhen};
use crate::pt::scan::Position;
use crate::units::{Address, Tsc};

impl Walk {
    /// `None` if what the thread of `timeslice` does at `time` is not to be listed.
    fn listed_as<S: Sink>(&self, timeslice: usize, time: Option<Tsc>) -> Option<WhoAndWhen> {
        let thread = || self.running.guest_thread().map_or(self.running.thread_of(timeslice), |guest| guest.thread);
        let who = || WhoAndWhen { thread: thread(), cpu: self.piece.cpu, time };
        (S::LISTS && self.is_wanted(timeslice, time)).then(who)
    }

    /// Lists the first `length` bytes of `id`.
    pub(super) fn list_executed<S: Sink>(
        &self,
        id: BlockId,
        length: usize,
        time: Option<Tsc>,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        let Some(who) = self.listed_as::<S>(self.running.index(), time) else { return };
        sink.execute(Executed {
            who,
            address: self.running.address(id, blocks),
            place: blocks[id].place,
            bytes: &blocks.bytes(id)[..length],
            mode: self.running.mode(),
            is_patched: blocks.is_variant(id),
        });
    }

    pub(super) fn list_branch<S: Sink>(&self, kind: BranchKind, from: Option<Site>, to: Option<Site>, sink: &mut S) {
        if let Some(who) = self.listed_as::<S>(self.running.index(), self.reader.stamp().time) {
            sink.branch(Branch { kind, who, from, to });
        }
    }

    /// Lists a branch that has been followed, so that `to` is looked up in the thread and the guest that it led to.
    pub(super) fn list_arrival<S: Sink>(
        &self,
        kind: BranchKind,
        from: Option<Site>,
        to: Option<Position>,
        blocks: &mut Blocks,
        sink: &mut S,
    ) {
        if S::LISTS {
            self.list_branch(kind, from, to.map(|to| self.site(to, blocks)), sink);
        }
    }

    pub(super) fn list_write<S: Sink>(&self, at: Option<Address>, value: u64, time: Option<Tsc>, sink: &mut S) {
        let timeslice = match self.state {
            State::At(_) => self.running.index(),
            // Without a flow, only the time says which thread wrote.
            _ => self.piece.timeslice_at(Tsc::order(time)),
        };
        if let Some(who) = self.listed_as::<S>(timeslice, time) {
            sink.write(who, at, value);
        }
    }

    pub(super) fn site(&self, position: Position, blocks: &mut Blocks) -> Site {
        let block = blocks.find(position, self.running.view());
        Site { address: position.address, place: block.map(|id| blocks[id].place) }
    }

    /// The last instruction of `id`.
    pub(super) fn last_site(&self, id: BlockId, blocks: &mut Blocks) -> Site {
        let block = blocks[id];
        let into_block = block.length - u16::from(block.last_length);
        let place = Place { offset: block.place.offset.wrapping_add(into_block.into()), ..block.place };
        Site { address: self.running.address(id, blocks).plus(into_block.into()), place: Some(place) }
    }
}
