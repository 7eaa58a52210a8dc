//! Compares two readings of the same code.

use std::ops::Range;

use crate::units::{FileOffset, Nanos};

/// A decoder takes on other code only at a thread's next interrupt or PSB. So the time in which code is unsettled
/// begins one tick of the slowest kernel clock before the earlier reading.
pub const LEAD: Nanos = Nanos(10_000_000);

pub const INT3: u8 = 0xcc;

/// The stretches of bytes in which `differs` holds. `old` and `new` lie at `start`.
pub fn differences(
    start: FileOffset,
    old: &[u8],
    new: &[u8],
    differs: impl Fn(u8, u8) -> bool,
) -> Vec<Range<FileOffset>> {
    let mut ranges = Vec::<Range<FileOffset>>::new();
    for (offset, _) in (start.0..).zip(old.iter().zip(new)).filter(|&(_, (&old, &new))| differs(old, new)) {
        match ranges.last_mut().filter(|last| last.end.0 == offset) {
            Some(last) => last.end.0 += 1,
            None => ranges.push(FileOffset(offset)..FileOffset(offset + 1)),
        }
    }
    ranges
}
