//! Which thread runs, in which mode and guest, and so which code an address means.
//!
//! The trace does not name threads. The piece's schedule does, by time, but timestamps in the trace lag or are
//! missing. The rules for picking a timeslice in spite of that are here. Timeslices go by their index in the schedule.

use std::sync::Arc;

use super::guest_cursor::GuestCursor;
use crate::code::{AddressSpace, View};
use crate::flow::blocks::{BlockId, Blocks};
use crate::flow::loss::Loss;
use crate::flow::piece::{GuestTimeslice, Piece, Timeslice};
use crate::flow::sink::GuestThread;
use crate::pt::scan::{Guest, Position};
use crate::units::{Address, Thread, Tsc};
use crate::x86::Mode;

#[derive(Clone, Debug)]
pub struct Running {
    piece: Arc<Piece>,
    timeslice: usize,
    /// Whether the timeslice was picked by a time before its start, so that the `__switch_to` for it may be yet to
    /// come.
    awaits_switch_to: bool,
    /// Whether `timeslice` only gives the code, and the flow may be that of a later one's thread.
    pub(super) has_unknown_thread: bool,
    /// In the guest of `timeslice`. It lasts across VM exits, until the flow is lost.
    pub(super) guest_cursor: Option<GuestCursor>,
    /// The last address that the trace gave, with its mode and guest.
    here: Position,
}

impl Running {
    pub(super) fn new(piece: Arc<Piece>) -> Running {
        Running {
            piece,
            timeslice: 0,
            awaits_switch_to: false,
            has_unknown_thread: false,
            guest_cursor: None,
            here: Position::default(),
        }
    }

    #[inline]
    pub(super) fn index(&self) -> usize {
        self.timeslice
    }

    #[inline]
    pub(super) fn timeslice(&self) -> &Timeslice {
        &self.piece.schedule[self.timeslice]
    }

    /// The thread for which flow in `timeslice` counts.
    #[inline]
    pub(super) fn thread_of(&self, timeslice: usize) -> Thread {
        if self.has_unknown_thread { Thread::UNKNOWN } else { self.piece.schedule[timeslice].thread }
    }

    pub(super) fn enter_timeslice(&mut self, timeslice: usize) {
        self.guest_cursor.take_if(|_| timeslice != self.timeslice);
        self.timeslice = timeslice;
    }

    /// `None` in the host, and in a guest where there is no side-band.
    #[inline]
    pub(super) fn guest_timeslice(&self) -> Option<&GuestTimeslice> {
        self.here.guest.and(self.guest_cursor).map(|cursor| &self.timeslice().in_guest[cursor.index])
    }

    pub(super) fn guest_thread(&self) -> Option<GuestThread> {
        self.here.guest.and(self.guest_cursor)?.thread(&self.timeslice().in_guest)
    }

    /// The place in the guest of `timeslice` once the flow is at `position` at `now`.
    pub(super) fn guest_cursor_at(&self, timeslice: usize, position: Position, now: Tsc) -> Option<GuestCursor> {
        let timeslices = &self.piece.schedule[timeslice].in_guest;
        match self.guest_cursor.filter(|_| timeslice == self.timeslice) {
            cursor if position.guest.is_none() => cursor,
            Some(cursor) => cursor.later(timeslices, position.address, now),
            None => GuestCursor::by_time(timeslices, position.address, now, self.piece.rules.lag),
        }
    }

    pub(super) fn set_awaits_switch_to(&mut self, awaits_switch_to: bool) {
        self.awaits_switch_to = awaits_switch_to;
    }

    /// Takes on the mode and the guest of `position`, and its half of the address space.
    #[inline]
    pub(super) fn move_to(&mut self, position: Position) {
        self.here = position;
    }

    pub(super) fn enter_guest(&mut self, guest: Guest) {
        self.here.guest = Some(guest);
    }

    pub(super) fn mode(&self) -> Mode {
        self.here.mode
    }

    #[inline]
    pub(super) fn guest(&self) -> Option<Guest> {
        self.here.guest
    }

    pub(super) fn in_kernel(&self) -> bool {
        self.here.address.is_kernel()
    }

    #[inline]
    pub fn here(&self) -> Position {
        self.here
    }

    /// `address`, in the present mode and guest.
    #[inline]
    pub(super) fn at(&self, address: Address) -> Position {
        self.here.moved_to(address)
    }

    #[inline]
    pub fn view(&self) -> View<'_> {
        if let Some(timeslice) = self.guest_timeslice() {
            return View { user: &timeslice.space, kernel: &timeslice.kernel };
        }
        let timeslice = self.timeslice();
        match self.here.guest {
            None => View { user: &timeslice.space, kernel: &timeslice.kernel },
            Some(_) => View {
                user: if self.piece.rules.guest_code { &timeslice.space } else { AddressSpace::EMPTY },
                kernel: timeslice.guest_kernel.as_deref().unwrap_or(AddressSpace::EMPTY),
            },
        }
    }

    pub(super) fn locate(&self, address: Address, blocks: &mut Blocks) -> Result<BlockId, Loss> {
        blocks.locate(self.at(address), self.view())
    }

    #[inline]
    pub(super) fn address(&self, id: BlockId, blocks: &mut Blocks) -> Address {
        blocks.address(id, self.view())
    }

    /// The timeslice at `time`, or the present one if the trace's clock has yet to reach that.
    pub(super) fn timeslice_by_time(&self, time: Tsc) -> usize {
        self.piece.timeslice_at(time).max(self.timeslice)
    }

    /// The running thread's timeslice at `now`, as it goes to `address`. That is a later one than the present if the
    /// thread has changed its mappings in the kernel, as by an exec.
    pub(super) fn latest_own_timeslice(&self, address: Address, now: Tsc) -> usize {
        let schedule = &self.piece.schedule;
        let own_from =
            |first| (first..schedule.len()).take_while(|&index| schedule[index].thread == self.timeslice().thread);
        let begun =
            own_from(self.timeslice).take_while(|&index| schedule[index].start <= now).last().unwrap_or(self.timeslice);
        if !self.piece.rules.coarse_time || address.is_kernel() {
            return begun;
        }
        // The clock may not have caught up with an exec.
        own_from(begun).find(|&index| schedule[index].space.mapping(address).is_some()).unwrap_or(begun)
    }

    /// The timeslice that a `__switch_to` at `now` leads to. `None` if that is the present one, or if no other follows.
    pub(super) fn timeslice_after_switch(&self, now: Tsc) -> Option<usize> {
        let schedule = &self.piece.schedule;
        if self.awaits_switch_to && now < self.timeslice().start {
            return None;
        }
        let is_next =
            |&index: &usize| schedule[index].thread != schedule[index - 1].thread && schedule[index].end > now;
        (self.timeslice + 1..schedule.len()).find(is_next)
    }
}
