//! Keeps only the end of a listing.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::num::NonZeroUsize;

/// An item is a line, with the remarks before it. Those start with `#`.
pub struct LastItems {
    limit: NonZeroUsize,
    items: VecDeque<Vec<u8>>,
    /// What has been written of the next item, and where its last line starts.
    next: Vec<u8>,
    line_start: usize,
    /// Whether there were more items than the limit.
    pub has_dropped: bool,
}

impl LastItems {
    pub fn new(limit: NonZeroUsize) -> LastItems {
        LastItems { limit, items: VecDeque::new(), next: Vec::new(), line_start: 0, has_dropped: false }
    }

    pub fn copy_to(&self, out: &mut impl Write) -> io::Result<()> {
        self.items.iter().chain([&self.next]).try_for_each(|item| out.write_all(item))?;
        out.flush()
    }

    fn end_line(&mut self) {
        if !self.next[self.line_start..].starts_with(b"#") {
            let oldest = (self.items.len() == self.limit.get()).then(|| self.items.pop_front()).flatten();
            self.has_dropped |= oldest.is_some();
            self.items.push_back(std::mem::replace(&mut self.next, oldest.unwrap_or_default()));
            self.next.clear();
        }
        self.line_start = self.next.len();
    }
}

impl Write for LastItems {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let line_end = memchr::memchr(b'\n', bytes).map(|at| at + 1);
        self.next.extend_from_slice(&bytes[..line_end.unwrap_or(bytes.len())]);
        line_end.into_iter().for_each(|_| self.end_line());
        Ok(line_end.unwrap_or(bytes.len()))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
