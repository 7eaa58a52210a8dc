//! Lets through only the calls that `--depth` and `--min-duration` ask for.

use rustc_hash::FxHashMap;

use crate::pt::clock::Conversion;
use crate::stacks::{Observer, Slice, ThreadInfo};
use crate::stream::Gap;
use crate::units::{Cpu, Nanos, Thread, Ticks};

#[derive(Debug)]
pub struct Limits {
    pub depth: Option<u32>,
    pub min_duration: Option<(Nanos, Conversion)>,
}

pub struct Sieve<'a, O> {
    limits: Limits,
    inner: &'a mut O,
    /// The open slices that are not yet known to be long enough, each with the CPU on which it began.
    held: FxHashMap<Thread, Vec<(Slice, Option<Cpu>)>>,
}

impl<'a, O: Observer> Sieve<'a, O> {
    pub fn new(limits: Limits, inner: &'a mut O) -> Sieve<'a, O> {
        Sieve { limits, inner, held: FxHashMap::default() }
    }
}

impl Limits {
    fn has_depth_of(&self, slice: &Slice) -> bool {
        self.depth.is_none_or(|limit| slice.depth < limit as usize)
    }
}

impl<O: Observer> Observer for Sieve<'_, O> {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        match self.limits.min_duration {
            _ if !self.limits.has_depth_of(slice) => {}
            Some(_) => self.held.entry(info.thread).or_default().push((*slice, info.cpu)),
            None => self.inner.enter(slice, info),
        }
    }

    fn exit(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        if !self.limits.has_depth_of(slice) {
            return;
        }
        let open = self.held.entry(info.thread).or_default();
        let length = slice.duration().or(Ticks::between(slice.start, slice.end)).unwrap_or_default();
        let is_short = self.limits.min_duration.is_some_and(|(least, clock)| clock.span(length) < least);
        // One that has been opened must be closed, even if the rest of it is another slice.
        if is_short && open.pop_if(|(held, _)| held.serial == slice.serial).is_some() {
            return;
        }
        for (held, cpu) in open.drain(..) {
            self.inner.enter(&held, &mut ThreadInfo { cpu, catalog: info.catalog, ..*info });
        }
        self.inner.exit(slice, info);
    }

    fn gap(&mut self, gap: &Gap) {
        self.inner.gap(gap);
    }

    fn wants_more(&self) -> bool {
        self.inner.wants_more()
    }
}
