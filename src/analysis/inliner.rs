//! Shows inlined functions to an observer, as slices between those of the real ones.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::{Level, Object};
use crate::stacks::{Activity, Boundary, Call, Observer, Passage, Serial, Slice, ThreadInfo, Wait};
use crate::stream::{Gap, ProbedCall};
use crate::units::{Thread, Ticks, Tsc};

/// A stay as the inner observer knows it.
struct Open {
    slice: Slice,
    /// The serial with which it came; `None` for an inlined function.
    original: Option<Serial>,
    /// How many inlined functions it and the slices beneath it are.
    inlined: usize,
}

#[derive(Default)]
struct Slices {
    open: Vec<Open>,
    /// Whether the latest site was a call site. If not, the next function is jumped to, and is in no inlined one.
    is_calling: bool,
}

impl Slices {
    /// The index of the first stay above the innermost real one.
    fn first_inlined(&self) -> usize {
        self.open.iter().rposition(|open| open.original.is_some()).map_or(0, |index| index + 1)
    }

    fn inlined(&self) -> usize {
        self.open.last().map_or(0, |open| open.inlined)
    }

    fn close_from(&mut self, first: usize, end: Option<Tsc>, closing: Boundary, tell: &mut impl FnMut(&Slice)) {
        for Open { slice, .. } in self.open.drain(first..).rev() {
            tell(&Slice { end, closing, ..slice });
        }
    }
}

/// It needs the detail of all lines. A site's time is shared among its instructions.
pub struct Inliner<'a> {
    inner: &'a mut dyn Observer,
    threads: FxHashMap<Thread, Slices>,
    latest: Serial,
}

impl<'a> Inliner<'a> {
    pub fn new(inner: &'a mut dyn Observer) -> Inliner<'a> {
        Inliner { inner, threads: FxHashMap::default(), latest: Serial::default() }
    }

    /// Makes `levels` the inlined functions above the running one, from `time` on.
    fn move_to(&mut self, levels: &[Level], depth: usize, time: Option<Tsc>, info: &mut ThreadInfo<'_>) {
        let slices = self.threads.entry(info.thread).or_default();
        let first = slices.first_inlined();
        let kept =
            slices.open[first..].iter().zip(levels).take_while(|(open, level)| open.slice.function == level.function);
        let kept = kept.count();
        slices.close_from(first + kept, time, Boundary::Seen, &mut |slice| self.inner.exit(slice, info));
        for level in &levels[kept..] {
            self.latest.0 += 1;
            let slice = Slice {
                function: level.function,
                marker: None,
                depth: depth + slices.inlined(),
                serial: self.latest,
                call: None,
                start: time,
                end: time,
                first_instruction: Default::default(),
                end_instruction: Default::default(),
                opening: Boundary::Seen,
                closing: Boundary::Unseen,
            };
            self.inner.enter(&slice, info);
            slices.open.push(Open { slice, original: None, inlined: slices.inlined() + 1 });
        }
    }
}

impl Observer for Inliner<'_> {
    fn pass(&mut self, &Passage { function, site, depth, mut start, ticks }: &Passage, info: &mut ThreadInfo<'_>) {
        let (mut ticks_left, mut instructions_left) = (ticks.0, u64::from(site.instructions));
        for (levels, instructions) in info.catalog.levels_in(function, site).iter() {
            let instructions = u64::from(*instructions);
            let share = ticks_left.saturating_mul(instructions).checked_div(instructions_left).unwrap_or(ticks_left);
            self.move_to(&levels[1..], depth, start, info);
            self.inner.spend(Activity::Running, Ticks(share), instructions, info);
            start = start.map(|time| time.saturating_add(Ticks(share)));
            ticks_left -= share;
            instructions_left -= instructions;
        }
        // A site without instructions is a call site.
        self.threads.entry(info.thread).or_default().is_calling = site.instructions == 0;
    }

    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let slices = self.threads.entry(info.thread).or_default();
        if !std::mem::take(&mut slices.is_calling) && slice.marker.is_none() {
            slices.close_from(slices.first_inlined(), slice.start, Boundary::Seen, &mut |slice| {
                self.inner.exit(slice, info)
            });
        }
        self.latest.0 += 1;
        let inlined = slices.inlined();
        let shown = Slice { depth: slice.depth + inlined, serial: self.latest, ..*slice };
        self.inner.enter(&shown, info);
        slices.open.push(Open { slice: shown, original: Some(slice.serial), inlined });
    }

    fn exit(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let slices = self.threads.entry(info.thread).or_default();
        slices.is_calling = false;
        slices.close_from(slices.first_inlined(), slice.end, slice.closing, &mut |slice| self.inner.exit(slice, info));
        // One that began before the selected time was never entered, and lies beneath all others.
        let entered = slices.open.pop_if(|open| open.original == Some(slice.serial));
        let (depth, serial) =
            entered.map_or((slice.depth, Serial::default()), |open| (open.slice.depth, open.slice.serial));
        self.inner.exit(&Slice { depth, serial, ..*slice }, info);
    }

    fn spend(&mut self, activity: Activity, ticks: Ticks, instructions: u64, info: &mut ThreadInfo<'_>) {
        self.inner.spend(activity, ticks, instructions, info);
    }

    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        self.inner.call(call, info);
    }

    fn wait(&mut self, wait: &Wait, info: &mut ThreadInfo<'_>) {
        self.inner.wait(wait, info);
    }

    fn gap(&mut self, gap: &Gap) {
        self.inner.gap(gap);
    }

    fn probed_call(&mut self, call: &ProbedCall) {
        self.inner.probed_call(call);
    }

    fn object(&mut self, object: &Arc<Object>) {
        self.inner.object(object);
    }

    fn wants_more(&self) -> bool {
        self.inner.wants_more()
    }
}
