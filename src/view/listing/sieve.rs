//! Lets through only the calls that `--depth`, `--min-duration` and `--space` ask for.

use rustc_hash::FxHashMap;

use crate::code::Space;
use crate::pt::clock::Conversion;
use crate::stacks::{Observer, Serial, Slice, ThreadInfo};
use crate::stream::Gap;
use crate::units::{Cpu, Nanos, Thread, Ticks};

#[derive(Debug)]
pub struct Limits {
    pub depth: Option<u32>,
    pub min_duration: Option<(Nanos, Conversion)>,
    /// An empty list leaves nothing out.
    pub spaces: Vec<Space>,
}

/// The open slices of one thread.
#[derive(Default)]
struct Open {
    /// Those that are not yet known to be long enough, each with the CPU on which it began.
    held: Vec<(Slice, Option<Cpu>)>,
    /// Those that are in another space, and so give no depth.
    hidden: Vec<Serial>,
}

pub struct Sieve<'a, O> {
    limits: Limits,
    inner: &'a mut O,
    threads: FxHashMap<Thread, Open>,
}

impl<'a, O: Observer> Sieve<'a, O> {
    pub fn new(limits: Limits, inner: &'a mut O) -> Sieve<'a, O> {
        Sieve { limits, inner, threads: FxHashMap::default() }
    }
}

impl Limits {
    fn has_space_of(&self, slice: &Slice) -> bool {
        self.spaces.is_empty() || self.spaces.contains(&slice.function.space())
    }

    /// `slice` at the depth at which it is shown, unless that is too deep.
    fn shown(&self, slice: &Slice, open: &Open) -> Option<Slice> {
        let depth = slice.depth.saturating_sub(open.hidden.len());
        self.depth.is_none_or(|limit| depth < limit as usize).then_some(Slice { depth, ..*slice })
    }
}

impl<O: Observer> Observer for Sieve<'_, O> {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let open = self.threads.entry(info.thread).or_default();
        match self.limits.shown(slice, open) {
            _ if !self.limits.has_space_of(slice) => open.hidden.push(slice.serial),
            Some(slice) if self.limits.min_duration.is_some() => open.held.push((slice, info.cpu)),
            Some(slice) => self.inner.enter(&slice, info),
            None => {}
        }
    }

    fn exit(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let open = self.threads.entry(info.thread).or_default();
        open.hidden.pop_if(|serial| *serial == slice.serial);
        let Some(slice) = self.limits.shown(slice, open).filter(|slice| self.limits.has_space_of(slice)) else {
            return;
        };
        let length = slice.duration().or(Ticks::between(slice.start, slice.end)).unwrap_or_default();
        let is_short = self.limits.min_duration.is_some_and(|(least, clock)| clock.span(length) < least);
        // One that has been opened must be closed, even if the rest of it is another slice.
        if is_short && open.held.pop_if(|(held, _)| held.serial == slice.serial).is_some() {
            return;
        }
        for (held, cpu) in open.held.drain(..) {
            self.inner.enter(&held, &mut ThreadInfo { cpu, catalog: info.catalog, ..*info });
        }
        self.inner.exit(&slice, info);
    }

    fn gap(&mut self, gap: &Gap) {
        self.inner.gap(gap);
    }

    fn wants_more(&self) -> bool {
        self.inner.wants_more()
    }
}
