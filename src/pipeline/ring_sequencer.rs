//! One ring on its way to the decoders: who ran on it when, and its bytes, cut into pieces.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::processes::Epochs;
use super::sequence::{Common, Sequenced};
use crate::flow::{Breaks, Loss, Piece, ThreadSpan};
use crate::profile::Notice;
use crate::pt::clock::{Clock, whole_tsc};
use crate::pt::config::Term;
use crate::pt::scan::{Engine, Scanner};
use crate::pt::sync::PsbPlus;
use crate::stream::{Aux, Cause, Chunk, Gap, Joint, Ring, Setup, Switches};
use crate::units::{Nanos, Thread, TraceOffset, Tsc};

/// Larger pieces mean less merging; smaller ones keep a worker's contexts in its cache.
const PIECE_SIZE: usize = 512 << 10;
/// No processor goes this long without a PSB.
const MAX_PIECE_SIZE: usize = 8 << 20;
/// Bounds the history of a ring on which threads run but no trace appears.
const MAX_SPANS: usize = 1 << 18;

/// A full ring disables each thread's event on its own, so some may still be off this long after trace has resumed.
const REVIVAL: Nanos = Nanos(200_000_000);

/// A span of time in which one thread ran with one set of mappings.
#[derive(Debug)]
struct OpenSpan {
    thread: Thread,
    epochs: Epochs,
    start: Nanos,
    end: Nanos,
}

#[derive(Debug)]
pub struct RingSequencer<'a> {
    setup: &'a Setup,
    common: &'a Common<'a>,
    ring: Ring,
    open_spans: VecDeque<OpenSpan>,
    /// AUX records whose bytes have yet to come.
    announced: VecDeque<(Aux, Nanos)>,
    received: TraceOffset,
    /// Up to when the received bytes reach; `None` while nothing shows that the ring is traced.
    published: Option<Nanos>,
    reference: Option<Tsc>,
    /// From the start of the next piece on.
    bytes: Vec<u8>,
    /// How many of `bytes` have been handed out, and up to when they reach.
    replay: usize,
    handed_out_until: Option<Tsc>,
    /// Those of the next piece.
    breaks: Breaks,
    /// How the clock stands where the next piece starts, if that is in a guest, whose TSC packets do not say.
    carried_clock: Option<Clock>,
    /// Stays that begin after this have no part in the bytes received.
    horizon: Nanos,
    /// Up to when threads may run untraced without the kernel saying so.
    doubtful_until: Nanos,
}

impl<'a> RingSequencer<'a> {
    pub fn new(setup: &'a Setup, common: &'a Common<'a>, ring: Ring) -> RingSequencer<'a> {
        RingSequencer {
            setup,
            common,
            ring,
            carried_clock: None,
            horizon: Nanos::NEVER,
            open_spans: VecDeque::new(),
            announced: VecDeque::new(),
            received: TraceOffset(0),
            published: None,
            reference: None,
            bytes: Vec::new(),
            replay: 0,
            handed_out_until: None,
            breaks: Breaks::default(),
            doubtful_until: Nanos(0),
        }
    }

    pub fn running(&self) -> Option<Thread> {
        self.open_spans.back().filter(|open_span| open_span.end == Nanos::NEVER).map(|open_span| open_span.thread)
    }

    /// Ends the current stay, if there is one, and begins another.
    pub fn enter(&mut self, thread: Thread, epochs: Epochs, time: Nanos) {
        self.leave(time);
        if self.open_spans.len() == MAX_SPANS {
            self.open_spans.pop_front();
        }
        let start = self.open_spans.back().map_or(time, |before| before.end.max(time));
        self.open_spans.push_back(OpenSpan { thread, epochs, start, end: Nanos::NEVER });
    }

    pub fn leave(&mut self, time: Nanos) {
        if let Some(open_span) = self.open_spans.back_mut().filter(|open_span| open_span.end == Nanos::NEVER) {
            open_span.end = time.max(open_span.start);
        }
    }

    pub fn start_tracing(&mut self, time: Nanos) {
        if self.published.is_none() {
            (self.published, self.handed_out_until) = (Some(time), self.setup.tsc(time));
        }
    }

    pub fn announce(&mut self, aux: Aux, time: Nanos) {
        self.announced.push_back((aux, time));
    }

    /// Takes in `chunk`, whose side-band records must all have been applied.
    pub fn receive(&mut self, chunk: &Chunk, out: &mut Vec<Sequenced>) {
        self.reference = chunk.reference;
        if chunk.joint != Joint::Continues {
            self.leap(chunk, out);
        }
        if let Some(clock) = self.setup.sideband_clock().filter(|_| self.setup.is_snapshot) {
            self.published = self.published.max(clock.nanos(chunk.reference));
        }
        self.received = chunk.offset;
        self.published.get_or_insert_default();
        let mut end = chunk.end().0;
        // A file pads each chunk to eight bytes, and only an AUX record tells padding from PAD.
        if let Some(last) = self.announced.iter().map(|(aux, _)| aux.end().0).take_while(|&last| last <= end).last()
            && last > chunk.offset.0
            && end - last < 8
        {
            end = last;
        }
        while self.received.0 < end {
            self.acknowledge(out);
            if !self.breaks.within && self.announced.front().is_some_and(|&(aux, _)| self.is_doubtful(aux)) {
                self.hand_out(true, out);
                self.breaks.within = true;
            }
            // A little at a time keeps the buffer small and warm. Without a clock, the next record has to be waited for.
            if self.setup.sideband_clock().is_some() && self.bytes.len() > self.replay + 2 * PIECE_SIZE {
                self.hand_out(false, out);
            }
            let step = end.min(self.received.0.saturating_add(PIECE_SIZE as u64));
            let until = self.announced.front().map_or(step, |(aux, _)| aux.end().0.min(step));
            self.bytes
                .extend(&chunk.bytes[(self.received.0 - chunk.offset.0) as usize..(until - chunk.offset.0) as usize]);
            self.received = TraceOffset(until);
        }
        self.acknowledge(out);
        if self.bytes.len() > self.replay + 2 * PIECE_SIZE {
            self.hand_out(false, out);
        }
    }

    /// Passes over what is missing before `chunk`, which starts at a PSB.
    fn leap(&mut self, chunk: &Chunk, out: &mut Vec<Sequenced>) {
        self.hand_out(true, out);
        let first = PsbPlus::first(&chunk.bytes, 0).filter(|psb| !psb.in_guest).and_then(|psb| psb.tsc);
        let (start, end) =
            (self.handed_out_until, first.map_or(self.handed_out_until, |tsc| whole_tsc(tsc, chunk.reference)));
        let affected = self
            .open_spans
            .iter()
            .map(|open_span| self.span(open_span))
            .filter(|span| Some(span.end) > start && span.start <= Tsc::order(end))
            .collect();
        out.push(Sequenced::Lost { ring: self.ring, start: Tsc::order(start), affected, skipped: None });
        if chunk.joint == Joint::AfterUnsaved {
            out.push(Sequenced::Notice(Tsc::order(start), Notice::Gap(self.gap(Gap::unsaved(), &(start..end)))));
        }
        (self.bytes, self.replay, self.breaks, self.carried_clock) = Default::default();
        self.handed_out_until = end;
    }

    /// Takes note of the AUX records whose bytes have all come.
    fn acknowledge(&mut self, out: &mut Vec<Sequenced>) {
        while let Some(&(aux, time)) = self.announced.front().filter(|(aux, _)| aux.end() <= self.received) {
            self.announced.pop_front();
            let (is_doubtful, since) = (self.is_doubtful(aux), self.published.unwrap_or(time).min(time));
            self.published = self.published.max(Some(time));
            if aux.has(Aux::TRUNCATED) {
                self.break_off(Loss::BufferFull, time, out);
                self.doubtful_until = if self.setup.switches == Switches::PerTask { Nanos::NEVER } else { Nanos(0) };
            } else if is_doubtful {
                self.doubtful_until = self.doubtful_until.min(time + REVIVAL);
                self.hand_out(true, out);
                let open_spans =
                    self.open_spans.range(self.open_spans.partition_point(|open_span| open_span.end <= since)..);
                let affected = open_spans
                    .take_while(|open_span| open_span.start < time)
                    .map(|open_span| self.span(open_span))
                    .collect();
                out.push(Sequenced::Lost { ring: self.ring, start: self.tsc(since), affected, skipped: None });
            }
            self.breaks.within = false;
            // Without a clock, these records are all that places a stay in the trace.
            if self.setup.sideband_clock().is_none()
                && self.open_spans.front().is_some_and(|open_span| open_span.end <= time)
            {
                self.horizon = time;
                self.hand_out(true, out);
                self.horizon = Nanos::NEVER;
                self.open_spans.drain(..self.open_spans.partition_point(|open_span| open_span.end <= time));
            }
        }
    }

    /// Whether trace may be missing anywhere since the record before `aux`.
    fn is_doubtful(&self, aux: Aux) -> bool {
        aux.has(Aux::PARTIAL) || self.published.unwrap_or_default() < self.doubtful_until
    }

    /// The bytes to come do not continue those received, as was noticed at `time`.
    fn break_off(&mut self, loss: Loss, time: Nanos, out: &mut Vec<Sequenced>) {
        if self.bytes.is_empty() && self.breaks.before.is_some() {
            return;
        }
        let noticed = Some((loss, self.setup.tsc(time)));
        self.breaks.after = noticed.clone();
        self.hand_out(true, out);
        (self.bytes, self.replay, self.breaks) = (Vec::new(), 0, Breaks { before: noticed, ..Breaks::default() });
        self.carried_clock = None;
    }

    /// Hands out everything received. Returns the time before which nothing more will happen on this ring.
    pub fn settle(&mut self, out: &mut Vec<Sequenced>) -> Nanos {
        self.acknowledge(out);
        self.hand_out(true, out);
        // The kernel publishes a thread's own ring when it stops running.
        let is_idle = self.setup.switches == Switches::PerTask
            && !self.setup.is_snapshot
            && self.running().is_none()
            && self.announced.is_empty();
        let Some(published) = self.published.filter(|_| !is_idle) else { return Nanos::NEVER };
        let unpublished = self.open_spans.get(self.open_spans.partition_point(|open_span| open_span.end <= published));
        unpublished.map_or(Nanos::NEVER, |open_span| open_span.start.max(published))
    }

    /// The stream has ended, at `end`.
    pub fn finish(&mut self, end: Nanos, out: &mut Vec<Sequenced>) {
        self.settle(out);
        if let Some((Loss::BufferFull, start)) = self.breaks.before.take().filter(|_| self.bytes.is_empty()) {
            let since = self.setup.clock().and_then(|clock| clock.nanos(start));
            let gap = Gap::buffer_full().on(self.ring.cpu()).during(since, Some(end));
            out.push(Sequenced::Notice(Tsc::order(start), Notice::Gap(Gap { count: 0, ..gap })));
        }
    }

    /// Cuts the bytes at PSBs. What follows the last cut goes out too if `with_tail`, and is kept to be replayed.
    fn hand_out(&mut self, with_tail: bool, out: &mut Vec<Sequenced>) {
        let after = self.breaks.after.take();
        if self.bytes.len() == self.replay && after.is_none() {
            return;
        }
        let (schedule, mut kept) = (self.schedule(), None::<PsbPlus>);
        let start_of = |kept: Option<PsbPlus>| kept.map_or(0, |psb| psb.start);
        while let Some(psb) = PsbPlus::first(&self.bytes, start_of(kept) + self.replay + PIECE_SIZE) {
            let clock = self.clock_at(start_of(kept), psb);
            let until = self.time_of(psb, clock).or(self.handed_out_until);
            out.extend(self.piece(start_of(kept)..psb.end, psb.start, until, &schedule));
            (kept, self.replay, self.breaks.before, self.carried_clock) = (Some(psb), 0, None, clock);
        }
        if with_tail {
            let (start, end) = (start_of(kept), self.bytes.len());
            self.breaks.after = after;
            let until = if self.setup.sideband_clock().is_some() {
                self.setup.tsc(self.published.unwrap_or_default())
            } else {
                self.reference
            };
            out.extend(self.piece(start..end, end, until, &schedule));
            let last = PsbPlus::backwards(&self.bytes).next();
            if let Some(psb) = last.filter(|psb| psb.start > start) {
                (kept, self.breaks.before, self.carried_clock) = (Some(psb), None, self.clock_at(start, psb));
            }
            self.replay = end - start_of(kept);
        }
        self.bytes.drain(..start_of(kept));
        if self.replay > MAX_PIECE_SIZE {
            (self.bytes, self.replay) = (Vec::new(), 0);
        }
        let needed_from =
            kept.and_then(|psb| self.setup.sideband_clock()?.nanos(self.time_of(psb, self.carried_clock)?));
        let outdated =
            self.open_spans.partition_point(|open_span| Some(open_span.end) < needed_from.min(self.published));
        self.open_spans.drain(..outdated);
    }

    /// The clock at the start of the next piece.
    fn clock(&self) -> Clock {
        let new = || Clock::new(self.setup.rates, self.setup.config.get(Term::MTC_PERIOD) as u32, self.reference);
        self.carried_clock.map_or_else(new, |clock| clock.with_reference(self.reference))
    }

    /// What a piece that starts at `psb` must be told of the time, given that the next starts at `start`.
    fn clock_at(&self, start: usize, psb: PsbPlus) -> Option<Clock> {
        let scanner = || Scanner::new(Engine::best(), self.common.rules.dialect, self.clock(), None);
        psb.in_guest.then(|| scanner().clock_after(&self.bytes[start..psb.start]))
    }

    fn time_of(&self, psb: PsbPlus, clock: Option<Clock>) -> Option<Tsc> {
        clock.map_or_else(|| whole_tsc(psb.tsc?, self.reference), |clock| clock.now().time)
    }

    /// The piece in `range`, whose own bytes end at `own_end` and at the time `until`, if anyone wants it.
    fn piece(
        &mut self,
        range: Range<usize>,
        own_end: usize,
        until: Option<Tsc>,
        schedule: &Arc<[ThreadSpan]>,
    ) -> Option<Sequenced> {
        let times = std::mem::replace(&mut self.handed_out_until, until)..until;
        let time_span = Tsc::order(times.start)..Tsc::order(until);
        if range.len() > MAX_PIECE_SIZE {
            let gap = Gap::new(Cause::Corrupt, "megabytes of the trace hold no PSB to decode from", "record again");
            return Some(Sequenced::Notice(time_span.start, Notice::Gap(gap.on(self.ring.cpu()))));
        }
        let Common { rules, patches, selection, skipper, .. } = self.common;
        let mut piece = Piece {
            cpu: self.ring.cpu(),
            bytes: Vec::new(),
            replay: self.replay,
            clock: self.clock(),
            rules: Arc::clone(rules),
            patches: Arc::clone(&patches.borrow()),
            schedule: Arc::clone(schedule),
            breaks: self.breaks.clone(),
        };
        // A tail may reach past the time of the last record.
        let is_bounded = own_end != range.end && self.setup.sideband_clock().is_some();
        if is_bounded && !selection.is_everything() {
            let spans = &schedule[piece.span_at(time_span.start.min(time_span.end))..=piece.span_at(time_span.end)];
            if time_span.start >= rules.window.end {
                return None;
            } else if time_span.end < rules.window.start || !spans.iter().any(|span| span.is_selected) {
                return Some(Sequenced::Lost {
                    ring: self.ring,
                    start: time_span.start,
                    affected: spans.to_vec(),
                    skipped: None,
                });
            }
        }
        let new_bytes = (own_end - range.start - self.replay) as u64;
        if skipper.as_ref().is_some_and(|skipper| !skipper.draw(self.ring, range.len())) {
            let (gap, affected) =
                (self.gap(Gap::skipped(), &times), piece.spans_during(time_span.start, time_span.end).to_vec());
            return Some(Sequenced::Lost {
                ring: self.ring,
                start: time_span.start,
                affected,
                skipped: Some((new_bytes, gap)),
            });
        }
        piece.bytes = self.bytes[range].to_vec();
        Some(Sequenced::Piece { ring: self.ring, piece, new_bytes })
    }

    fn gap(&self, gap: Gap, time_span: &Range<Option<Tsc>>) -> Gap {
        let nanos = |time: Option<Tsc>| self.setup.clock().and_then(|clock| clock.nanos(time));
        gap.on(self.ring.cpu()).during(nanos(time_span.start), nanos(time_span.end))
    }

    fn span(&self, open_span: &OpenSpan) -> ThreadSpan {
        let Epochs { user, kernel, guest_kernel } = &open_span.epochs;
        ThreadSpan {
            thread: open_span.thread,
            space: Arc::clone(&user.borrow()),
            kernel: Arc::clone(&kernel.borrow()),
            guest_kernel: guest_kernel.as_ref().map(|epoch| Arc::clone(&epoch.borrow())),
            start: self.tsc(open_span.start),
            end: self.setup.sideband_clock().map_or(Tsc::NEVER, |clock| Tsc::order(clock.tsc(open_span.end))),
            is_ours: Some(open_span.thread.pid) == self.common.ours,
            is_selected: self.common.selection.has_thread(open_span.thread),
        }
    }

    fn schedule(&self) -> Arc<[ThreadSpan]> {
        let mut spans: Vec<ThreadSpan> = self
            .open_spans
            .iter()
            .take_while(|open_span| open_span.start <= self.horizon)
            .map(|open_span| self.span(open_span))
            .collect();
        if spans.last().is_none_or(|last| last.end != Tsc::NEVER) {
            let (start, kernel) = spans
                .last()
                .map(|last| (last.end, Arc::clone(&last.kernel)))
                .unwrap_or((Tsc::EARLIEST, Arc::default()));
            let (thread, space) = (Thread::UNKNOWN, Arc::default());
            spans.push(ThreadSpan {
                thread,
                space,
                kernel,
                guest_kernel: None,
                start,
                end: Tsc::NEVER,
                is_ours: false,
                is_selected: self.common.selection.has_thread(thread),
            });
        }
        spans.into()
    }

    fn tsc(&self, time: Nanos) -> Tsc {
        Tsc::order(self.setup.tsc(time))
    }
}
