//! Looks up the blocks that TIPs lead to, ahead of the hot loop, so that the cache misses overlap.

use std::ops::Range;

use super::steps::{Head, Steps};
use crate::flow::blocks::{Blocks, KnownIps};
use crate::flow::walk::{ViewKey, Walk};
use crate::pt::scan::ScanItem;

/// An item of the period, with its address looked up.
#[derive(Clone, Copy, Debug)]
pub(super) struct ResolvedTip {
    /// `NONE` for an event, or where there is no code.
    pub head: Head,
    /// That of its [`ScanItem`].
    pub horizon: u32,
    /// Its index in the period.
    pub item: u32,
}

impl ResolvedTip {
    #[inline]
    fn new(head: Head, item: ScanItem, index: usize) -> ResolvedTip {
        ResolvedTip { head, horizon: item.horizon, item: index as u32 }
    }
}

/// Resolves `items` from index `first` on, for as long as each is a TIP to a block that has been seen before.
/// Returns the index of the first that is not. It calls nothing, so all its values stay in registers.
#[inline(never)]
fn resolve_known(items: &[ScanItem], tips: &mut [ResolvedTip], first: usize, known: KnownIps, steps: &Steps) -> usize {
    let tips = &mut tips[..items.len()];
    for index in first..items.len() {
        let item = items[index];
        match item.tip().and_then(|address| known.block_at(address)).and_then(|block| steps.known_head(block)) {
            Some(head) => tips[index] = ResolvedTip::new(head, item, index),
            None => return index,
        }
    }
    items.len()
}

/// The items from where the cursor once stood, up to and including the first that the hot loop cannot take.
#[derive(Debug, Default)]
pub(super) struct ResolvedTips {
    /// By item. Those outside `resolved` are stale.
    tips: Vec<ResolvedTip>,
    resolved: Range<u32>,
    /// No horizon among those in `resolved` is greater.
    max_horizon: u32,
    /// The number of the period that they are in, and the view in which they were looked up.
    valid_for: Option<(usize, ViewKey)>,
}

impl ResolvedTips {
    /// Periods and views can be told apart only within one walk.
    pub fn begin_walk(&mut self) {
        self.valid_for = None;
    }

    /// Resolves the items from the cursor on, unless that has been done for this period and view.
    #[inline(always)]
    pub fn update(&mut self, walk: &Walk, steps: &mut Steps, blocks: &mut Blocks) {
        let (reader, running) = (walk.reader(), walk.running());
        let key = Some((reader.period_number(), running.view_key()));
        let first = reader.cursor().item;
        if self.valid_for == key && self.resolved.contains(&first) {
            return;
        }
        let items = reader.period().items();
        self.tips.resize(self.tips.len().max(items.len()), ResolvedTip { head: Head::NONE, horizon: 0, item: 0 });

        let (view, here) = (running.view(), running.here());
        let for_walker = walk.last_trusted_item().filter(|&item| item >= first);
        let limit = for_walker.map_or(items.len(), |item| items.len().min(item as usize));
        let mut next = first as usize;
        loop {
            next = resolve_known(&items[..limit], &mut self.tips, next, blocks.known_ips(here, view), steps);
            let address = items[..limit].get(next).and_then(|item| item.tip());
            let Some(block) = address.and_then(|address| blocks.find(here.moved_to(address), view)) else { break };
            self.tips[next] = ResolvedTip::new(steps.head(block, blocks), items[next], next);
            next += 1;
        }
        self.tips[next] = ResolvedTip::new(Head::NONE, items[next], next);
        self.resolved = first..next as u32 + 1;
        // Items are in order of their bits.
        self.max_horizon = items[next].bit + 1;
        self.valid_for = key;
    }

    /// The resolved ones from `item` on.
    #[inline]
    pub fn starting_at(&self, item: u32) -> &[ResolvedTip] {
        assert!(self.resolved.start <= item);
        &self.tips[item as usize..self.resolved.end as usize]
    }

    #[inline]
    pub fn max_horizon(&self) -> u32 {
        self.max_horizon
    }
}
