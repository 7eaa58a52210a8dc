//! Which thread runs, in which mode and guest, and so which code an address means.
//!
//! The trace does not name threads. The piece's schedule does, by time, but timestamps in the trace lag or are
//! missing. The rules for picking a span in spite of that are here. Spans go by their index in the schedule.

use std::sync::Arc;

use super::guest_turn::GuestTurn;
use crate::code::{AddressSpace, View};
use crate::flow::blocks::{BlockId, Blocks};
use crate::flow::loss::Loss;
use crate::flow::piece::{GuestSpan, Piece, ThreadSpan};
use crate::flow::sink::GuestThread;
use crate::pt::scan::{Guest, Position};
use crate::units::{Address, Tsc};
use crate::x86::Mode;

/// Within a piece, an address means the same block for as long as this stays the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ViewKey {
    span: usize,
    guest_span: Option<usize>,
    mode: Mode,
    is_in_guest: bool,
}

#[derive(Clone, Debug)]
pub struct Running {
    piece: Arc<Piece>,
    span: usize,
    /// Whether the span was picked by a time before its start, so that the `__switch_to` for it may be yet to come.
    awaits_switch_to: bool,
    /// In the guest of `span`. It lasts across VM exits, until the flow is lost.
    pub(super) guest_turn: Option<GuestTurn>,
    /// The last address that the trace gave, with its mode and guest.
    here: Position,
}

impl Running {
    pub(super) fn new(piece: Arc<Piece>) -> Running {
        Running { piece, span: 0, awaits_switch_to: false, guest_turn: None, here: Position::default() }
    }

    #[inline]
    pub(super) fn index(&self) -> usize {
        self.span
    }

    #[inline]
    pub(super) fn span(&self) -> &ThreadSpan {
        &self.piece.schedule[self.span]
    }

    pub(super) fn enter_span(&mut self, span: usize) {
        self.guest_turn.take_if(|_| span != self.span);
        self.span = span;
    }

    /// `None` in the host, and in a guest where there is no side-band.
    #[inline]
    pub(super) fn guest_span(&self) -> Option<&GuestSpan> {
        self.here.guest.and(self.guest_turn).map(|turn| &self.span().in_guest[turn.index])
    }

    pub(super) fn guest_thread(&self) -> Option<GuestThread> {
        self.here.guest.and(self.guest_turn)?.thread(&self.span().in_guest)
    }

    /// The turn in the guest of `span` once the flow is at `position` at `now`.
    pub(super) fn guest_turn_at(&self, span: usize, position: Position, now: Tsc) -> Option<GuestTurn> {
        let spans = &self.piece.schedule[span].in_guest;
        match self.guest_turn.filter(|_| span == self.span) {
            turn if position.guest.is_none() => turn,
            Some(turn) => turn.later(spans, position.address, now),
            None => GuestTurn::by_time(spans, position.address, now, self.piece.rules.lag),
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
        if let Some(span) = self.guest_span() {
            return View { user: &span.space, kernel: &span.kernel };
        }
        let span = self.span();
        match self.here.guest {
            None => View { user: &span.space, kernel: &span.kernel },
            Some(_) => View {
                user: if self.piece.rules.guest_code { &span.space } else { AddressSpace::EMPTY },
                kernel: span.guest_kernel.as_deref().unwrap_or(AddressSpace::EMPTY),
            },
        }
    }

    #[inline]
    pub fn view_key(&self) -> ViewKey {
        let guest_span = self.guest_turn.map(|turn| turn.index);
        ViewKey { span: self.span, guest_span, mode: self.here.mode, is_in_guest: self.here.guest.is_some() }
    }

    pub(super) fn locate(&self, address: Address, blocks: &mut Blocks) -> Result<BlockId, Loss> {
        blocks.locate(self.at(address), self.view())
    }

    #[inline]
    pub(super) fn address(&self, id: BlockId, blocks: &mut Blocks) -> Address {
        blocks.address(id, self.view())
    }

    /// The span at `time`, or the present one if the trace's clock has yet to reach that.
    pub(super) fn span_by_time(&self, time: Tsc) -> usize {
        self.piece.span_at(time).max(self.span)
    }

    /// The running thread's span at `now`, as it goes to `address`. That is a later one than the present if the thread
    /// has changed its mappings in the kernel, as by an exec.
    pub(super) fn latest_own_span(&self, address: Address, now: Tsc) -> usize {
        let schedule = &self.piece.schedule;
        let own_from =
            |first| (first..schedule.len()).take_while(|&index| schedule[index].thread == self.span().thread);
        let begun = own_from(self.span).take_while(|&index| schedule[index].start <= now).last().unwrap_or(self.span);
        if !self.piece.rules.coarse_time || address.is_kernel() {
            return begun;
        }
        // The clock may not have caught up with an exec.
        own_from(begun).find(|&index| schedule[index].space.mapping(address).is_some()).unwrap_or(begun)
    }

    /// The span that a `__switch_to` at `now` leads to. `None` if that is the present one, or if no other follows.
    pub(super) fn span_after_switch(&self, now: Tsc) -> Option<usize> {
        let schedule = &self.piece.schedule;
        if self.awaits_switch_to && now < self.span().start {
            return None;
        }
        let is_next =
            |&index: &usize| schedule[index].thread != schedule[index - 1].thread && schedule[index].end > now;
        (self.span + 1..schedule.len()).find(is_next)
    }
}
