//! Remembers where in the stream's file the bytes of a buffer came from.

use std::collections::VecDeque;
use std::ops::Range;

use crate::units::FileOffset;

/// So many bytes, and where the file has them if it does.
#[derive(Debug, Default)]
pub struct Extents(VecDeque<(usize, Option<FileOffset>)>);

impl Extents {
    pub fn push(&mut self, length: usize, start: Option<FileOffset>) {
        match self.0.back_mut() {
            Some((last, at)) if at.map(|at| FileOffset(at.0 + *last as u64)) == start => *last += length,
            _ => self.0.push_back((length, start)),
        }
    }

    /// Forgets the first `count` bytes.
    pub fn drain(&mut self, mut count: usize) {
        while let Some((length, _)) = self.0.pop_front_if(|(length, _)| *length <= count) {
            count -= length;
        }
        if let Some((length, start)) = self.0.front_mut() {
            (*length, *start) = (*length - count, start.map(|start| FileOffset(start.0 + count as u64)));
        }
    }

    /// The ranges of the file that make up `range` of the buffer. `None` unless the file has all of it.
    pub fn of(&self, range: Range<usize>) -> Option<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        let mut at = 0;
        for &(length, start) in &self.0 {
            let wanted = range.start.max(at)..range.end.min(at + length);
            if !wanted.is_empty() {
                let first = start?.0 + (wanted.start - at) as u64;
                ranges.push(first..first + wanted.len() as u64);
            }
            at += length;
        }
        Some(ranges)
    }
}
