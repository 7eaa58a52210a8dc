//! Watches the live decode for a call, and saves the trace around it.

use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::thread::{Scope, ScopedJoinHandle};

use anyhow::Result;

use super::{Archive, Control};
use crate::code::Pattern;
use crate::profile::{Call, Matcher, Observer, Report, SingleCall, ThreadInfo, Totals};
use crate::pt::clock::Conversion;
use crate::recording::Written;
use crate::units::Nanos;

/// Enough of each ring before the call for some ordinary ones to compare it with.
const RUN_UP: usize = 256 << 10;

#[derive(Clone, Debug)]
pub struct Condition {
    pub function: Pattern,
    pub longer_than: Option<Nanos>,
}

/// What a trigger has seen, up to its last hit.
#[derive(Debug, Default)]
pub struct Watched {
    pub hits: u32,
    pub calls: u64,
    pub slowest: Nanos,
    pub totals: Totals,
    /// Whether a hit could not be saved.
    pub has_failed: bool,
}

/// Hears of each hit once it has been saved, on a thread of its own.
pub type OnHit = dyn Fn(&SingleCall, &Result<(PathBuf, Written)>) + Sync;

pub struct Trigger<'scope, 'env> {
    pub scope: &'scope Scope<'scope, 'env>,
    pub matcher: Matcher,
    pub longer_than: Option<Nanos>,
    pub wanted: u32,
    pub output: &'env Path,
    pub on_hit: &'env OnHit,
    pub clock: Conversion,
    pub archive: Archive,
    pub control: Control,
    /// A launched command runs on untraced after the last hit, and is waited for.
    pub has_command: bool,
    pub watched: Watched,
    /// Each says whether its hit was saved.
    pub savers: Vec<ScopedJoinHandle<'scope, bool>>,
}

impl Observer for Trigger<'_, '_> {
    fn exit(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        if self.watched.hits == self.wanted || !call.has_start || !self.matcher.matches(call.function, info.catalog) {
            return;
        }
        let Some(duration) = call.elapsed().map(|ticks| self.clock.span(ticks)) else { return };
        (self.watched.calls, self.watched.slowest) = (self.watched.calls + 1, self.watched.slowest.max(duration));
        if self.longer_than.is_some_and(|limit| duration <= limit) {
            return;
        }
        self.watched.hits += 1;
        let (call, mut path, on_hit) = (
            SingleCall::new(call, info, self.clock),
            self.output.components().as_path().as_os_str().to_owned(),
            self.on_hit,
        );
        if self.watched.hits > 1 {
            path.push(format!(".{}", self.watched.hits));
        }
        let cut = self.archive.around(call.start_ns..call.end_ns + Nanos(1), RUN_UP);
        self.savers.push(self.scope.spawn(move || {
            let saved = cut.save(path.as_ref());
            on_hit(&call, &saved);
            saved.is_ok()
        }));
        match (self.watched.hits == self.wanted, self.has_command) {
            (true, true) => self.control.toggle().store(true, Ordering::Relaxed),
            (true, false) => self.control.stop(),
            (false, _) => {}
        }
    }

    fn interval(&mut self, report: Report, _: Option<crate::units::Nanos>) {
        self.watched.totals.trace_bytes += report.totals.trace_bytes;
        self.watched.totals.decoded_bytes += report.totals.decoded_bytes;
    }
}
