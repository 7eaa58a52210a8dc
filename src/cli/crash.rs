//! Adds to a crash what takes a second look at the recording.

use std::collections::VecDeque;
use std::num::NonZeroUsize;

use crate::code::Space;
use crate::profile::Report;
use crate::session::Recording;
use crate::stacks::{Boundary, Detail, Observer, Slice, ThreadInfo};
use crate::units::Nanos;

const MAX_CALLS: usize = 6;

#[derive(Default)]
struct LastCalls(VecDeque<std::sync::Arc<str>>);

impl Observer for LastCalls {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        let function = info.catalog.function(slice.function);
        if slice.opening == Boundary::Seen && slice.function.space() == Space::User && !function.is_plt_stub() {
            self.0.drain(..(self.0.len() + 1).saturating_sub(MAX_CALLS));
            self.0.push_back(function.name.text.clone());
        }
    }
}

/// Following every call would slow each report down, so the thread's last stretch is decoded again.
pub fn add_last_calls(report: &mut Report, recording: &Recording, jobs: NonZeroUsize) {
    if let Some(crash) = report.crash.as_mut().filter(|crash| crash.function.is_some())
        && let Some(tid) = crash.tid
        && let Some(last_stretch) =
            recording.of_one_thread(tid, &[], crash.calls_since.unwrap_or_default()..Nanos::NEVER)
    {
        let mut calls = LastCalls::default();
        last_stretch.without_callers().decode(jobs, Detail::ALL_CALLS, &mut calls);
        crash.last_calls = calls.0.iter().map(ToString::to_string).collect();
    }
}
