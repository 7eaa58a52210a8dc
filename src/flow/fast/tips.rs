//! Looks up the blocks that TIPs lead to, ahead of the hot loop, so that the cache misses overlap.

use std::ops::Range;

use super::steps::{Head, Steps};
use crate::flow::blocks::Blocks;
use crate::flow::walk::{ViewKey, Walk};

/// An item of the period, with its address looked up.
#[derive(Clone, Copy, Debug)]
pub(super) struct ResolvedTip {
    /// `NONE` for an event, or where there is no code.
    pub head: Head,
    /// That of its [`ScanItem`](crate::pt::scan::ScanItem).
    pub horizon: u32,
    /// Its index in the period.
    pub item: u32,
}

/// The items from where the cursor once stood, up to and including the first that the hot loop cannot take.
#[derive(Debug, Default)]
pub(super) struct ResolvedTips {
    /// By item. Those outside `resolved` are stale.
    tips: Vec<ResolvedTip>,
    resolved: Range<u32>,
    /// The greatest horizon among those in `resolved`.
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
        let unresolved = ResolvedTip { head: Head::NONE, horizon: 0, item: 0 };
        self.tips.resize(self.tips.len().max(items.len()), unresolved);

        let view = running.view();
        let here = running.here();
        let for_walker = walk.last_trusted_item();
        let mut end = first;
        let mut max_horizon = 0;
        for (item, tip) in items.iter().zip(&mut self.tips).skip(first as usize) {
            *tip = ResolvedTip { horizon: item.horizon, item: end, ..unresolved };
            end += 1;
            max_horizon = max_horizon.max(item.horizon);
            let Some(address) = item.tip().filter(|_| Some(tip.item) != for_walker) else { break };
            let Some(block) = blocks.find(here.moved_to(address), view) else { break };
            tip.head = steps.head(block, blocks);
        }
        self.resolved = first..end;
        self.max_horizon = max_horizon;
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
