//! Interleaves the flow of all rings, and the events beside it, in order of time.
//!
//! A ring's pieces keep their own order. What happened after the settled time waits, since a ring that
//! lags may still bring something older.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use rustc_hash::FxHashMap;

use crate::stacks::StreamEvent;
use crate::stream::Ring;
use crate::units::Tsc;

/// How many bytes may wait for a ring that lags. perf reads a quiet CPU only at the end, so its files can need much.
pub const MAX_HELD: usize = 1 << 30;

/// `P` is what is left of a piece: a worker's result for a profile, and the piece itself for a listing.
#[derive(Debug)]
pub struct FlowOrder<P> {
    /// Each piece with its size in bytes. No queue is empty.
    rings: FxHashMap<Ring, VecDeque<(P, usize)>>,
    /// Each of those rings is either here, with the time of what comes next in it, or in `untimed`.
    /// Of two rings at one time, the lower goes first.
    by_time: BinaryHeap<Reverse<(Tsc, Ring)>>,
    /// The rings that are new, or have moved on.
    untimed: Vec<Ring>,
    events: VecDeque<(Tsc, StreamEvent)>,
    settled: Tsc,
    /// Whether flow has gone ahead of the settled time for lack of room.
    is_unordered: bool,
    bytes: usize,
    max_bytes: usize,
}

/// What comes next.
pub enum Due<'a, P> {
    /// It comes before any flow of the same time.
    StreamEvent(Tsc, StreamEvent),
    /// `piece` may go on for as long as what comes next in it happened by `until`.
    Piece { ring: Ring, piece: &'a mut P, until: Tsc },
}

impl<P> FlowOrder<P> {
    /// While more than `max_bytes` wait, rings that lag are not waited for.
    /// [`StreamEvent::Unordered`] comes before the first such flow.
    pub fn new(max_bytes: usize) -> FlowOrder<P> {
        FlowOrder {
            rings: FxHashMap::default(),
            by_time: BinaryHeap::new(),
            untimed: Vec::new(),
            events: VecDeque::new(),
            settled: Tsc::EARLIEST,
            is_unordered: false,
            bytes: 0,
            max_bytes,
        }
    }

    pub fn push_piece(&mut self, ring: Ring, piece: P, bytes: usize) {
        self.bytes += bytes;
        let queue = self.rings.entry(ring).or_default();
        if queue.is_empty() {
            self.untimed.push(ring);
        }
        queue.push_back((piece, bytes));
    }

    /// Without a `time`, it is due at once.
    pub fn push_event(&mut self, time: Option<Tsc>, event: StreamEvent) {
        let time = Tsc::order(time);
        self.events.insert(self.events.partition_point(|&(other, _)| other <= time), (time, event));
    }

    /// Everything that happened up to `time` has been pushed.
    pub fn settle(&mut self, time: Tsc) {
        self.settled = time;
    }

    /// `None` if all that is left has to wait. `next_time` says when the next thing in a piece happened.
    pub fn next_due(&mut self, mut next_time: impl FnMut(Ring, &mut P) -> Tsc) -> Option<Due<'_, P>> {
        let limit = if self.bytes > self.max_bytes { Tsc::NEVER } else { self.settled };
        for ring in self.untimed.drain(..) {
            let (piece, _) = &mut self.rings.get_mut(&ring).expect("it has a piece")[0];
            let time = next_time(ring, piece);
            self.by_time.push(Reverse((time, ring)));
        }
        let earliest = self.by_time.peek().map(|&Reverse(earliest)| earliest);
        if limit > self.settled && !std::mem::replace(&mut self.is_unordered, true) {
            return Some(Due::StreamEvent(self.settled, StreamEvent::Unordered));
        }
        let now = earliest.map_or(limit, |(time, _)| time.min(limit));
        if let Some((time, event)) = self.events.pop_front_if(|(time, _)| *time <= now) {
            return Some(Due::StreamEvent(time, event));
        }
        let (_, ring) = earliest.filter(|&(time, _)| time <= limit)?;
        self.by_time.pop();
        self.untimed.push(ring);
        let mut until = limit;
        if let Some(&Reverse((time, rival))) = self.by_time.peek() {
            until = until.min(if ring < rival { time } else { time.just_before() });
        }
        if let Some((time, _)) = self.events.front() {
            until = until.min(time.just_before());
        }
        Some(Due::Piece { ring, piece: &mut self.rings.get_mut(&ring)?[0].0, until })
    }

    /// Drops the piece of `ring` that was due last, which has been used up. True if the ring has another.
    pub fn finish_piece(&mut self, ring: Ring) -> bool {
        let Some(queue) = self.rings.get_mut(&ring) else { return false };
        self.bytes -= queue.pop_front().map_or(0, |(_, bytes)| bytes);
        let has_more = !queue.is_empty();
        if !has_more {
            self.rings.remove(&ring);
            self.untimed.retain(|&other| other != ring);
        }
        has_more
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::stream::Warning;
    use crate::units::Cpu;

    /// Each piece is the times of the things in it.
    type Order = FlowOrder<VecDeque<u64>>;

    fn at(time: u64) -> Tsc {
        Tsc::new(time).unwrap()
    }

    fn push(order: &mut Order, cpu: u32, times: &[u64]) {
        order.push_piece(Ring::Cpu(Cpu(cpu)), times.iter().copied().collect(), 10);
    }

    fn event(order: &mut Order, time: u64, text: &str) {
        order.push_event(Tsc::new(time), StreamEvent::Warning(Warning::verbatim(text)));
    }

    /// All that is due, as `CPU@TIME` or an event's text.
    fn drain(order: &mut Order) -> String {
        let mut seen = Vec::new();
        while let Some(due) = order.next_due(|_, piece| at(piece[0])) {
            match due {
                Due::StreamEvent(_, StreamEvent::Warning(text)) => seen.push(text.to_string()),
                Due::StreamEvent(_, other) => seen.push(format!("{other:?}")),
                Due::Piece { ring, piece, until } => {
                    while let Some(time) = piece.pop_front_if(|time| at(*time) <= until) {
                        seen.push(format!("{}@{time}", ring.cpu().unwrap()));
                    }
                    if piece.is_empty() {
                        order.finish_piece(ring);
                    }
                }
            }
        }
        seen.join(" ")
    }

    #[test]
    fn events_go_before_flow_of_their_time_and_lower_rings_before_higher() {
        let mut order = Order::new(100);
        push(&mut order, 1, &[10, 20, 30]);
        push(&mut order, 0, &[20, 30, 40]);
        event(&mut order, 30, "timed");
        event(&mut order, 0, "untimed");
        assert_eq!(drain(&mut order), "untimed");
        order.settle(at(30));
        assert_eq!(drain(&mut order), "1@10 0@20 1@20 timed 0@30 1@30");
        order.settle(Tsc::NEVER);
        assert_eq!(drain(&mut order), "0@40");
    }

    #[test]
    fn past_its_bound_it_stops_waiting_until_it_is_within_it_again() {
        let mut order = Order::new(20);
        push(&mut order, 0, &[10]);
        push(&mut order, 0, &[20]);
        assert_eq!(drain(&mut order), "");
        push(&mut order, 0, &[30]);
        assert_eq!(drain(&mut order), "Unordered 0@10");
        push(&mut order, 1, &[5]);
        assert_eq!(drain(&mut order), "1@5");
    }
}
