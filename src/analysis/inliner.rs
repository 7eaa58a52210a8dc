//! Shows inlined functions to an observer, as stays between those of the real ones.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::code::{Level, Object};
use crate::stacks::{Activity, Boundary, Call, Observer, Passage, Serial, Stay, ThreadInfo, Wait};
use crate::stream::{Gap, ProbedCall};
use crate::units::{Thread, Ticks, Tsc};

/// A stay as the inner observer knows it.
struct Open {
    stay: Stay,
    /// The serial with which it came; `None` for an inlined function.
    original: Option<Serial>,
    /// How many inlined functions it and the stays beneath it are.
    inlined: usize,
}

#[derive(Default)]
struct Stays {
    open: Vec<Open>,
    /// Whether the latest spot was a call site. If not, the next function is jumped to, and is in no inlined one.
    is_calling: bool,
}

impl Stays {
    /// The index of the first stay above the innermost real one.
    fn first_inlined(&self) -> usize {
        self.open.iter().rposition(|open| open.original.is_some()).map_or(0, |index| index + 1)
    }

    fn inlined(&self) -> usize {
        self.open.last().map_or(0, |open| open.inlined)
    }

    fn close_from(&mut self, first: usize, end: Option<Tsc>, closing: Boundary, tell: &mut impl FnMut(&Stay)) {
        for Open { stay, .. } in self.open.drain(first..).rev() {
            tell(&Stay { end, closing, ..stay });
        }
    }
}

/// It needs the detail of all lines. A spot's time is shared among its instructions.
pub struct Inliner<'a> {
    inner: &'a mut dyn Observer,
    threads: FxHashMap<Thread, Stays>,
    latest: Serial,
}

impl<'a> Inliner<'a> {
    pub fn new(inner: &'a mut dyn Observer) -> Inliner<'a> {
        Inliner { inner, threads: FxHashMap::default(), latest: Serial::default() }
    }

    /// Makes `levels` the inlined functions above the running one, from `time` on.
    fn move_to(&mut self, levels: &[Level], depth: usize, time: Option<Tsc>, info: &mut ThreadInfo<'_>) {
        let stays = self.threads.entry(info.thread).or_default();
        let first = stays.first_inlined();
        let kept =
            stays.open[first..].iter().zip(levels).take_while(|(open, level)| open.stay.function == level.function);
        let kept = kept.count();
        stays.close_from(first + kept, time, Boundary::Seen, &mut |stay| self.inner.exit(stay, info));
        for level in &levels[kept..] {
            self.latest.0 += 1;
            let stay = Stay {
                function: level.function,
                marker: None,
                depth: depth + stays.inlined(),
                serial: self.latest,
                call: None,
                start: time,
                end: time,
                opening: Boundary::Seen,
                closing: Boundary::Unseen,
            };
            self.inner.enter(&stay, info);
            stays.open.push(Open { stay, original: None, inlined: stays.inlined() + 1 });
        }
    }
}

impl Observer for Inliner<'_> {
    fn pass(&mut self, &Passage { function, spot, depth, mut start, ticks }: &Passage, info: &mut ThreadInfo<'_>) {
        let (mut ticks_left, mut instructions_left) = (ticks.0, u64::from(spot.instructions));
        for (levels, instructions) in info.catalog.levels_in(function, spot).iter() {
            let instructions = u64::from(*instructions);
            let share = ticks_left.saturating_mul(instructions).checked_div(instructions_left).unwrap_or(ticks_left);
            self.move_to(&levels[1..], depth, start, info);
            self.inner.spend(Activity::Running, Ticks(share), instructions, info);
            start = start.map(|time| time.saturating_add(Ticks(share)));
            ticks_left -= share;
            instructions_left -= instructions;
        }
        // A spot without instructions is a call site.
        self.threads.entry(info.thread).or_default().is_calling = spot.instructions == 0;
    }

    fn enter(&mut self, stay: &Stay, info: &mut ThreadInfo<'_>) {
        let stays = self.threads.entry(info.thread).or_default();
        if !std::mem::take(&mut stays.is_calling) && stay.marker.is_none() {
            stays
                .close_from(stays.first_inlined(), stay.start, Boundary::Seen, &mut |stay| self.inner.exit(stay, info));
        }
        self.latest.0 += 1;
        let inlined = stays.inlined();
        let shown = Stay { depth: stay.depth + inlined, serial: self.latest, ..*stay };
        self.inner.enter(&shown, info);
        stays.open.push(Open { stay: shown, original: Some(stay.serial), inlined });
    }

    fn exit(&mut self, stay: &Stay, info: &mut ThreadInfo<'_>) {
        let stays = self.threads.entry(info.thread).or_default();
        stays.is_calling = false;
        stays.close_from(stays.first_inlined(), stay.end, stay.closing, &mut |stay| self.inner.exit(stay, info));
        // One that began before the selected time was never entered, and lies beneath all others.
        let entered = stays.open.pop_if(|open| open.original == Some(stay.serial));
        let (depth, serial) =
            entered.map_or((stay.depth, Serial::default()), |open| (open.stay.depth, open.stay.serial));
        self.inner.exit(&Stay { depth, serial, ..*stay }, info);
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
