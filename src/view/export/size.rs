//! Estimates the size of the formats that spell out each stack. The others are bounded, or go by function.

use crate::analysis::{StackFrame, Weight};
use crate::profile::{Profile, ShortNames};
use crate::stacks::Counts;

/// `frame` gives the bytes that each frame takes.
fn of_stacks(profile: &mut Profile, is_written: impl Fn(Counts) -> bool, frame: impl Fn(&StackFrame) -> usize) -> u64 {
    const NUMBERS: u64 = 8;
    let Profile { tree, catalog, .. } = profile;
    let mut frames = rustc_hash::FxHashMap::default();
    let (mut lengths, mut all) = (vec![0], 0);
    for node in tree.nodes() {
        let edge = tree.edge(node);
        let own =
            *frames.entry(edge).or_insert_with(|| StackFrame::of(edge, tree, catalog).map_or(0, |each| frame(&each)));
        let length = *lengths.push_mut(lengths[tree.parent(node).index()] + own as u64);
        all += if is_written(tree.own(node)) { length + NUMBERS } else { 0 };
    }
    all
}

pub fn folded(profile: &mut Profile, names: &ShortNames<'_>, weight: Weight) -> u64 {
    let is_written = |counts: Counts| match weight {
        Weight::Instructions => counts.instructions != 0,
        Weight::Cpu(_) | Weight::Elapsed(_) => counts.elapsed().0 != 0,
    };
    of_stacks(profile, is_written, |frame| names.of(&frame.name).len() + 1)
}

/// Before compression, which is what pprof has to hold in memory.
pub fn pprof(profile: &mut Profile) -> u64 {
    const LOCATION: usize = 2;
    of_stacks(profile, |counts| counts != Counts::default(), |_| LOCATION)
}
