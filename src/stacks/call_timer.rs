//! Keeps a thread's time, and tells the observer of the calls and slices that its stack begins and ends.

use std::ops::Range;

use super::edge::Marker;
use super::observer::{Activity, Boundary, Call, Observer, Outcome, Passage, Serial, Slice, ThreadInfo};
use super::selection::Selector;
use super::wait::Wait;
use crate::code::{CodeSite, FunctionId};
use crate::flow::{Pause, TimedCall};
use crate::units::{InstructionNumber, Ticks, Tsc};

/// What a thread's clocks show.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    time: Option<Tsc>,
    /// The thread's total time off the CPU.
    off_cpu: Ticks,
}

/// What the timer keeps of a thread between its runs.
#[derive(Debug, Default)]
pub struct ThreadClock {
    now: Reading,
    /// That of the next instruction, while slices are followed.
    pub instruction: InstructionNumber,
    /// That of its first instruction in the selected time, if it has run before that.
    pub first_selected: InstructionNumber,
    /// Why tracing has been off since `now`, if it has.
    pause: Option<Pause>,
    /// The time off the CPU since `now`.
    unspent: Ticks,
    /// Only frames in the region have slices.
    open_slices: usize,
}

/// An open call on a thread's stack.
#[derive(Clone, Copy, Debug)]
pub struct Begun {
    /// The index of the frame with which it ends.
    pub frame: usize,
    pub function: FunctionId,
    serial: Serial,
    /// The call's time off the CPU is the thread's total minus `start.off_cpu`. For a call that has been suspended, the
    /// latter is made up to keep that true, and can wrap round.
    start: Reading,
}

impl Begun {
    pub fn moved_to(self, frame: usize) -> Begun {
        Begun { frame, ..self }
    }
}

/// An open call on a suspended stack, which belongs to no thread.
#[derive(Clone, Copy, Debug)]
pub struct SuspendedCall {
    call: Begun,
    /// On the thread that it left.
    left: Reading,
}

impl SuspendedCall {
    /// The call on a thread that took its stack up `at` a reading of its own clocks.
    pub fn resume(self, at: Reading) -> Begun {
        let SuspendedCall { call, left } = self;
        let suspended = Ticks::between(left.time, at.time).unwrap_or_default();
        let own = left.off_cpu.0.wrapping_sub(call.start.off_cpu.0).wrapping_add(suspended.0);
        Begun { start: Reading { off_cpu: Ticks(at.off_cpu.0.wrapping_sub(own)), ..call.start }, ..call }
    }

    pub fn frame(&self) -> usize {
        self.call.frame
    }
}

pub struct CallTimer<'a> {
    pub clock: &'a mut ThreadClock,
    pub next_serial: &'a mut Serial,
    pub selector: &'a mut Selector,
    pub info: ThreadInfo<'a>,
    pub observer: &'a mut dyn Observer,
    /// Whether calls that begin now are to be timed.
    pub times_calls: bool,
    pub follows_slices: bool,
    pub knows_time_off_cpu: bool,
}

impl CallTimer<'_> {
    pub fn reading(&self) -> Reading {
        self.clock.now
    }

    /// Moves on to `time`, unless the thread is past that. Tracing is on from then.
    #[inline]
    pub fn advance(&mut self, time: Option<Tsc>) {
        self.run_until(time, 0, None);
    }

    /// The same, for a thread that has run so many `instructions` meanwhile. They may be those of one `site`.
    #[inline]
    pub fn run_until(&mut self, time: Option<Tsc>, instructions: u64, site: Option<(FunctionId, CodeSite)>) {
        let pause = self.clock.pause.take();
        let start = self.clock.now.time;
        let span = Ticks::between(start, time.max(start)).unwrap_or_default();
        let away = if time > start { std::mem::take(&mut self.clock.unspent).min(span) } else { Ticks(0) };
        self.clock.now.time = time.max(start);
        self.clock.now.off_cpu += away;
        self.clock.instruction = self.clock.instruction.plus(instructions);
        if self.clock.open_slices != 0 {
            let ticks = Ticks(span.0 - away.0);
            match site.filter(|_| self.selector.has_time(time)) {
                Some((function, site)) => {
                    let depth = self.clock.open_slices;
                    self.observer.pass(&Passage { function, site, depth, start, ticks }, &mut self.info);
                }
                None if instructions == 0 && time <= start => {}
                None => {
                    let activity = pause.map_or(Activity::Running, |why| self.if_known(Activity::Untraced(why)));
                    self.observer.spend(activity, ticks, instructions, &mut self.info);
                }
            }
            if away != Ticks(0) {
                self.observer.spend(self.if_known(Activity::OffCpu), away, 0, &mut self.info);
            }
        }
    }

    fn if_known(&self, activity: Activity) -> Activity {
        if self.knows_time_off_cpu { activity } else { Activity::Unknown }
    }

    pub fn was_away(&mut self, wait: &Wait) {
        self.clock.unspent += wait.span;
        let is_selected = self.selector.has_time(Some(wait.since.saturating_add(wait.span)));
        if self.follows_slices && self.knows_time_off_cpu && is_selected && self.is_in_region() {
            self.observer.wait(wait, &mut self.info);
        }
    }

    /// The thread is not seen again, so nothing else will tell of the time for which it has been off the CPU.
    pub fn spend_time_away(&mut self) {
        let away = self.clock.unspent;
        if away != Ticks(0) {
            self.advance(self.clock.now.time.map(|time| time.saturating_add(away)));
        }
    }

    pub fn pause(&mut self, why: Pause) {
        self.clock.pause = Some(why);
    }

    /// Whether the thread's running function is in the region. Slices must be followed.
    pub fn is_in_region(&self) -> bool {
        self.selector.region.is_everything() || self.clock.open_slices != 0
    }

    fn serial(&mut self) -> Serial {
        self.next_serial.0 += 1;
        *self.next_serial
    }

    fn is_hidden(&mut self, function: FunctionId) -> bool {
        self.info.catalog.function(function).is_hidden
    }

    /// `function` has been called in `frame`. `None` if that call is not to be timed.
    #[inline]
    pub fn begin(&mut self, function: FunctionId, frame: usize) -> Option<Begun> {
        let start = self.clock.now;
        let is_timed = self.times_calls && self.selector.has_time(start.time) && !self.is_hidden(function);
        is_timed.then(|| Begun { frame, function, serial: self.serial(), start })
    }

    pub fn end(&mut self, call: Begun, outcome: Outcome) {
        self.report(call, self.clock.now, outcome);
    }

    pub fn suspend(&self, call: Begun) -> SuspendedCall {
        SuspendedCall { call, left: self.clock.now }
    }

    /// Gives up on a suspended call. It was last seen when it was suspended.
    pub fn abandon(&mut self, SuspendedCall { call, left }: SuspendedCall, outcome: Outcome) {
        self.report(call, left, outcome);
    }

    /// Reports a call that has not run since it was suspended, and is still open at `end`.
    pub fn abandon_at(&mut self, call: SuspendedCall, end: Option<Tsc>) {
        let end = Reading { time: end.max(call.left.time), off_cpu: Ticks(0) };
        self.report(call.resume(end), end, Outcome::Open);
    }

    /// Reports a call that began and ended within one run, and so never left the CPU.
    pub fn report_inner(&mut self, &TimedCall { function, start, end }: &TimedCall) {
        // As in `advance`, the thread's time never runs backwards.
        let at = |time: Option<Tsc>| Reading { time: time.max(self.clock.now.time), off_cpu: Ticks(0) };
        let (start, end) = (at(start), at(end));
        if self.times_calls && self.selector.has_time(start.time) {
            let serial = self.serial();
            self.report(Begun { frame: 0, function, serial, start }, end, Outcome::Ended);
        }
    }

    pub fn report_short_calls(&mut self, time: Tsc, calls: u64) {
        if self.follows_slices {
            self.observer.count_calls(time, calls, &mut self.info);
        }
    }

    fn report(&mut self, Begun { function, serial, start, .. }: Begun, end: Reading, outcome: Outcome) {
        let is_outside = start.time.is_none() || Tsc::order(end.time) >= self.selector.window.end;
        let call = Call {
            function,
            serial,
            start: start.time,
            // Another CPU's timestamps may lag behind those of the one on which the call began.
            end: end.time.max(start.time).map(|end| end.min(self.selector.window.end)),
            off_cpu: None,
            outcome: if is_outside { Outcome::Edge } else { outcome },
        };
        let off_cpu = Ticks(end.off_cpu.0.wrapping_sub(start.off_cpu.0)).min(call.age().unwrap_or_default());
        self.observer.call(&Call { off_cpu: self.knows_time_off_cpu.then_some(off_cpu), ..call }, &mut self.info);
    }

    /// `None` for a hidden function, and for one in a space that is not selected.
    pub fn open_slice(
        &mut self,
        function: FunctionId,
        marker: Option<Marker>,
        call: Option<&Begun>,
        opening: Boundary,
    ) -> Option<Slice> {
        if self.is_hidden(function) || !self.selector.selection.has_space(function.space()) {
            return None;
        }
        let slice = Slice {
            function,
            marker,
            depth: self.clock.open_slices,
            serial: self.serial(),
            call: call.and_then(|call| Some((call.serial, call.start.time?))),
            start: self.clock.now.time,
            end: self.clock.now.time,
            first_instruction: self.clock.instruction,
            end_instruction: self.clock.instruction,
            opening,
            closing: Boundary::Unseen,
        };
        self.clock.open_slices += 1;
        if self.selector.has_time(slice.start) {
            self.observer.enter(&slice, &mut self.info);
        }
        Some(slice)
    }

    /// Reports the part of `slice` that lies in the window.
    pub fn close_slice(&mut self, slice: Slice, closing: Boundary) {
        self.clock.open_slices -= 1;
        let Range { start: from, end: until } = self.selector.window;
        let (start, end) = (Tsc::order(slice.start), Tsc::order(self.clock.now.time));
        if start < until && end >= from {
            let clipped = Slice {
                start: slice.start.map(|start| start.max(from)),
                end: self.clock.now.time.map(|end| end.min(until)),
                first_instruction: slice.first_instruction.max(self.clock.first_selected),
                end_instruction: self.clock.instruction,
                opening: if start >= from { slice.opening } else { Boundary::Unseen },
                closing: if end < until { closing } else { Boundary::Unseen },
                ..slice
            };
            self.observer.exit(&clipped, &mut self.info);
        }
    }
}
