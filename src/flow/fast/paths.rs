//! The blocks that generated code runs between two entries of its log, in a function whose lines are followed.

use std::num::NonZeroU32;

use crate::code::CodeSite;
use crate::flow::blocks::Block;
use crate::flow::functions::MetFunctions;
use crate::flow::sink::{Path, PathSite, Sink, Transfer};
use crate::pt::scan::PsbPeriod;

/// The end of a path among all sites.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct PathEnd(pub NonZeroU32);

#[derive(Debug, Default)]
pub(super) struct Paths(Vec<PathSite>);

impl Paths {
    const MAX_SITES: usize = 1 << 22;

    pub fn is_full(&self) -> bool {
        self.0.len() >= Paths::MAX_SITES
    }

    #[inline]
    fn ending_at(&self, end: u32) -> &[PathSite] {
        let sites = &self.0[..end as usize];
        &sites[sites.len() - sites.last().map_or(0, |last| usize::from(last.index) + 1)..]
    }

    pub fn can_extend(&self, PathEnd(end): PathEnd) -> bool {
        self.ending_at(end.get()).len() < Path::MAX_LENGTH
    }

    /// `path` and then `block`, which uses so many `packets`.
    pub fn extend(&mut self, path: Option<PathEnd>, block: &Block, packets: u8) -> PathEnd {
        let end = path.map_or(0, |PathEnd(end)| end.get());
        let earlier = self.ending_at(end);
        let (length, packets) = (earlier.len(), packets + earlier.last().map_or(0, |last| last.packets));
        if end as usize != self.0.len() {
            self.0.extend_from_within(end as usize - length..end as usize);
        }
        let site = CodeSite { offset: block.place.offset, instructions: block.instructions };
        let exit = site.offset.wrapping_add(u32::from(block.length) - 1);
        self.0.push(PathSite { site, exit, packets, index: length as u8 });
        PathEnd(NonZeroU32::new(self.0.len() as u32).expect("a site has been added"))
    }

    /// The path that has ended at `ordinal`.
    #[inline]
    pub fn get(&self, end: u32, ordinal: u32) -> Path<'_> {
        Path { sites: self.ending_at(end), key: end, ordinal }
    }

    /// Tells `sink` of a `log` that may hold paths. The transfers between those go together.
    #[inline(always)]
    pub fn tell(&self, mut log: &[Transfer], period: &PsbPeriod, functions: &MetFunctions, sink: &mut impl Sink) {
        if self.0.is_empty() {
            return sink.transfers(log, period, functions);
        }
        // The sink's clock is that of all ordinals before this.
        let mut next_mark = 0;
        while let [first, rest @ ..] = log {
            let Some(end) = first.tag.path() else {
                // A transfer without instructions of its own follows a path, which has said where its call is.
                let plain = log.iter().take_while(|transfer| transfer.instructions != 0).count();
                match plain {
                    0 => first.tell(period, functions, sink),
                    _ => sink.transfers(&log[..plain], period, functions),
                }
                log = &log[plain.max(1)..];
                continue;
            };
            let may_call = rest.first().is_none_or(|next| next.tag.is_call());
            if may_call || first.ordinal >= next_mark || !sink.repeat_path(end) {
                sink.retire_path(self.get(end, first.ordinal), period);
                next_mark = period.stamps().next_mark(first.ordinal);
            }
            log = rest;
        }
    }
}
