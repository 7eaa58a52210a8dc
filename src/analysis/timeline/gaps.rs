//! The gaps that have a place in time, each by itself.

use std::ops::RangeInclusive;

use crate::stream::Gap;
use crate::units::Nanos;

/// Past this many, a gap joins the last one with the same cause.
const MAX_GAPS: usize = 50_000;

/// Each has a start and an end.
#[derive(Debug, Default)]
pub struct TimedGaps(Vec<Gap>);

/// Makes `gap` stand for `other` too, which has the same cause.
fn join(gap: &mut Gap, other: &Gap) {
    gap.cpu.take_if(|cpu| other.cpu != Some(*cpu));
    gap.pid.take_if(|pid| other.pid != Some(*pid));
    gap.tid.take_if(|tid| other.tid != Some(*tid));
    (gap.start_ns, gap.end_ns) = (gap.start_ns.min(other.start_ns), gap.end_ns.max(other.end_ns));
    gap.duration_ns = gap.duration_ns.zip(other.duration_ns).map(|(own, more)| own + more);
    gap.count = gap.count.saturating_add(other.count);
}

impl TimedGaps {
    pub fn add(&mut self, gap: &Gap) {
        let Some(start) = gap.start_ns.or(gap.end_ns) else { return };
        let gap = Gap { start_ns: Some(start), end_ns: gap.end_ns.max(Some(start)), ..gap.clone() };
        let is_full = self.0.len() >= MAX_GAPS;
        // A pause is reported in many parts, of which only the first has a count.
        let is_alike = |last: &&mut Gap| last.cause == gap.cause && (is_full || last.cpu == gap.cpu);
        match (is_full || gap.count == 0).then(|| self.0.iter_mut().rfind(is_alike)).flatten() {
            Some(last) => join(last, &gap),
            None => self.0.push(gap),
        }
    }

    pub fn time(&self) -> Option<RangeInclusive<Nanos>> {
        Some(self.0.iter().filter_map(|gap| gap.start_ns).min()?..=self.0.iter().filter_map(|gap| gap.end_ns).max()?)
    }

    /// Short ones of one cause that are no further apart than `least` come as one.
    pub fn during(&self, time: &RangeInclusive<Nanos>, least: Nanos) -> Vec<Gap> {
        let overlaps = |gap: &&Gap| gap.start_ns <= Some(*time.end()) && gap.end_ns >= Some(*time.start());
        let mut found = Vec::from_iter(self.0.iter().filter(overlaps));
        found.sort_by_key(|gap| (gap.cause, gap.start_ns));
        let mut joined = Vec::<Gap>::new();
        for gap in found {
            let is_short = gap.end_ns <= gap.start_ns.map(|start| start + least);
            let is_near =
                |last: &&mut Gap| last.cause == gap.cause && gap.start_ns <= last.end_ns.map(|end| end + least);
            match joined.last_mut().filter(|last| is_short && is_near(last) && last.detail == gap.detail) {
                Some(last) => join(last, gap),
                None => joined.push(gap.clone()),
            }
        }
        joined
    }
}
