//! The descriptors that go with an answer.

use std::fs::File;
use std::os::fd::{AsRawFd, RawFd};

pub(super) fn raw_descriptors<'a>(files: impl IntoIterator<Item = &'a File>) -> Vec<RawFd> {
    files.into_iter().map(AsRawFd::as_raw_fd).collect()
}
