//! Lets through only the calls that `--depth`, `--min-duration` and `--space` ask for.

use rustc_hash::FxHashMap;

use crate::code::Space;
use crate::pt::clock::Conversion;
use crate::stacks::{Observer, Serial, Stay, ThreadInfo};
use crate::stream::Gap;
use crate::units::{Cpu, Nanos, Thread, Ticks};

#[derive(Debug)]
pub struct Limits {
    pub depth: Option<u32>,
    pub min_duration: Option<(Nanos, Conversion)>,
    /// An empty list leaves nothing out.
    pub spaces: Vec<Space>,
}

/// The open stays of one thread.
#[derive(Default)]
struct Open {
    /// Those that are not yet known to be long enough, each with the CPU on which it began.
    held: Vec<(Stay, Option<Cpu>)>,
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
    fn has_space_of(&self, stay: &Stay) -> bool {
        self.spaces.is_empty() || self.spaces.contains(&stay.function.space())
    }

    /// `stay` at the depth at which it is shown, unless that is too deep.
    fn shown(&self, stay: &Stay, open: &Open) -> Option<Stay> {
        let depth = stay.depth.saturating_sub(open.hidden.len());
        self.depth.is_none_or(|limit| depth < limit as usize).then_some(Stay { depth, ..*stay })
    }
}

impl<O: Observer> Observer for Sieve<'_, O> {
    fn enter(&mut self, stay: &Stay, info: &mut ThreadInfo<'_>) {
        let open = self.threads.entry(info.thread).or_default();
        match self.limits.shown(stay, open) {
            _ if !self.limits.has_space_of(stay) => open.hidden.push(stay.serial),
            Some(stay) if self.limits.min_duration.is_some() => open.held.push((stay, info.cpu)),
            Some(stay) => self.inner.enter(&stay, info),
            None => {}
        }
    }

    fn exit(&mut self, stay: &Stay, info: &mut ThreadInfo<'_>) {
        let open = self.threads.entry(info.thread).or_default();
        open.hidden.pop_if(|serial| *serial == stay.serial);
        let Some(stay) = self.limits.shown(stay, open).filter(|stay| self.limits.has_space_of(stay)) else { return };
        let length = stay.duration().or(Ticks::between(stay.start, stay.end)).unwrap_or_default();
        let is_short = self.limits.min_duration.is_some_and(|(least, clock)| clock.span(length) < least);
        // One that has been opened must be closed, even if the rest of it is another stay.
        if is_short && open.held.pop_if(|(held, _)| held.serial == stay.serial).is_some() {
            return;
        }
        for (held, cpu) in open.held.drain(..) {
            self.inner.enter(&held, &mut ThreadInfo { cpu, catalog: info.catalog, ..*info });
        }
        self.inner.exit(&stay, info);
    }

    fn gap(&mut self, gap: &Gap) {
        self.inner.gap(gap);
    }

    fn wants_more(&self) -> bool {
        self.inner.wants_more()
    }
}
