//! The merger: takes the workers' results as the pieces were handed out, and applies their parts in order of time.

use std::sync::Arc;
use std::time::Instant;

use crossbeam::channel::{Receiver, RecvTimeoutError};

use super::order::{Due, FlowOrder, MAX_HELD};
use crate::flow::Timeslice;
use crate::stacks::StreamEvent;
use crate::stage::{Backlog, Charge};
use crate::stream::{Gap, Ring};
use crate::units::Tsc;

/// What a worker has made of one piece: a series of parts, each with a time.
pub trait PieceResult: Send {
    /// Stands in for trace that is not decoded, in which `affected` ran from `start` on.
    fn lost(gap: Option<Gap>, start: Tsc, affected: &[Timeslice]) -> Self;

    /// When part `index` happened; `None` past the last.
    fn time(&self, index: usize) -> Option<Tsc>;

    /// Roughly how much memory it holds, in bytes.
    fn footprint(&self) -> usize;
}

/// How many bytes of trace a result stands for.
#[derive(Clone, Copy, Debug)]
pub struct TraceBytes {
    pub traced: u64,
    pub decoded: u64,
}

/// What results are merged into.
pub trait Merge {
    type Result: PieceResult;

    /// `time` is the earliest possible if the event has none.
    fn event(&mut self, time: Tsc, event: StreamEvent);

    /// Takes in what concerns `result` as a whole, before any of its parts.
    fn begin(&mut self, result: &mut Self::Result, bytes: TraceBytes);

    fn apply(&mut self, result: &Self::Result, index: usize, ring: Ring);

    /// Does whatever is due by the clock on the wall, and returns when to be called again.
    fn tick(&mut self) -> Option<Instant>;

    /// False once it has had enough.
    fn wants_more(&mut self) -> bool;
}

pub enum Message<R> {
    /// `decoded` yields the result once a worker has it.
    Piece {
        ring: Ring,
        bytes: u64,
        decoded: Receiver<Decoded<R>>,
    },
    Lost {
        ring: Ring,
        skipped_bytes: u64,
        result: Box<R>,
    },
    StreamEvent(Option<Tsc>, StreamEvent),
    Settled(Tsc),
}

pub struct Decoded<R> {
    pub result: R,
    /// The piece's, which keeps its objects alive until their functions have been merged.
    pub schedule: Arc<[Timeslice]>,
    pub _charge: Charge,
}

/// A result whose parts from `next` on have yet to be applied.
struct Held<R> {
    result: R,
    next: usize,
    /// `None` once it has begun.
    bytes: Option<TraceBytes>,
    _schedule: Option<Arc<[Timeslice]>>,
    _charge: Charge,
}

/// Ends with the messages, or when `merged` has had enough.
pub fn run<M: Merge>(merged: &mut M, messages: Receiver<(Message<M::Result>, Charge)>, held: &Backlog) {
    let mut order = FlowOrder::new(MAX_HELD);
    while let Some((message, _charge)) = receive(&messages, merged).filter(|_| merged.wants_more()) {
        let mut hold = |ring: Ring, result: M::Result, bytes: TraceBytes, schedule| {
            let size = result.footprint();
            order.push_piece(
                ring,
                Held { result, next: 0, bytes: Some(bytes), _schedule: schedule, _charge: held.charge(size) },
                size,
            );
        };
        match message {
            Message::Piece { ring, bytes, decoded } => {
                let Some(Decoded { result, schedule, .. }) = receive(&decoded, merged) else { return };
                hold(ring, result, TraceBytes { traced: bytes, decoded: bytes }, Some(schedule));
            }
            Message::Lost { ring, skipped_bytes, result } => {
                hold(ring, *result, TraceBytes { traced: skipped_bytes, decoded: 0 }, None);
            }
            Message::StreamEvent(
                time,
                event @ (StreamEvent::Change(..) | StreamEvent::Unpaused | StreamEvent::End),
            ) => order.push_event(time, event),
            Message::StreamEvent(time, StreamEvent::Gap(gap)) if gap.cause.is_hole() => {
                order.push_event(time, StreamEvent::Gap(gap))
            }
            // A view must show a pause at once, and while it lasts no trace comes to move the time on.
            Message::StreamEvent(_, event) => order.push_event(None, event),
            Message::Settled(time) => order.settle(time),
        }
        apply_what_is_due(merged, &mut order);
    }
}

/// Waits for `channel`, and meanwhile lets `merged` keep to the clock.
fn receive<T>(channel: &Receiver<T>, merged: &mut impl Merge) -> Option<T> {
    loop {
        let Some(deadline) = merged.tick() else { return channel.recv().ok() };
        match channel.recv_deadline(deadline) {
            Err(RecvTimeoutError::Timeout) => {}
            received => return received.ok(),
        }
    }
}

fn apply_what_is_due<M: Merge>(merged: &mut M, order: &mut FlowOrder<Held<M::Result>>) {
    while let Some(due) = order.next_due(|_, held| Tsc::order(held.result.time(held.next))) {
        match due {
            Due::StreamEvent(time, event) => merged.event(time, event),
            Due::Piece { ring, piece: held, until } => {
                if let Some(bytes) = held.bytes.take() {
                    merged.begin(&mut held.result, bytes);
                }
                while held.result.time(held.next).is_some_and(|time| time <= until) {
                    merged.apply(&held.result, held.next, ring);
                    held.next += 1;
                }
                if held.result.time(held.next).is_none() {
                    order.finish_piece(ring);
                }
            }
        }
    }
}
