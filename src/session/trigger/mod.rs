//! Watches the live decode for a call, and saves the trace around it.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::sync::{Arc, RwLock};
use std::thread::{Scope, ScopedJoinHandle};
use std::time::Duration;

use anyhow::{Result, bail};

use super::history::History;
use super::stored::Watching;
use super::tracing::{Finished, Session};
use crate::capture::Control;
use crate::code::{Object, Pattern};
use crate::profile::{
    ByFunction, Call, Detail, Fate, Matcher, Observer, Report, Selection, SingleCall, ThreadInfo, Totals, Untimed,
};
use crate::pt::clock::Conversion;
use crate::recording::Written;
use crate::stage;
use crate::stream::Cause;
use crate::units::Nanos;

/// How much of the stream a trigger holds. It has to cover the slow call and the decoders' backlog.
const HISTORY: usize = 192 << 20;
/// Enough of each ring before the call for some ordinary ones to compare it with.
const RUN_UP: usize = 256 << 10;
/// Each object that is kept holds a descriptor or two.
const MAX_OBJECTS: usize = 256;

#[derive(Clone, Debug)]
pub struct Condition {
    pub function: Pattern,
    pub longer_than: Option<Nanos>,
}

/// What a trigger has seen, up to its last hit.
#[derive(Debug, Default)]
pub struct Watched {
    pub hits: u32,
    pub functions: ByFunction<Seen>,
    pub totals: Totals,
    pub resolution: Option<Nanos>,
    /// The first of those that the target has mapped, until a call is seen. They tell why there was none.
    pub objects: Vec<Arc<Object>>,
    /// Whether all that the target ran was decoded.
    pub is_whole: bool,
    /// Whether a hit could not be saved.
    pub has_failed: bool,
}

/// The calls of one function.
#[derive(Debug, Default)]
pub struct Seen {
    pub timed: u64,
    /// Among the timed ones.
    pub slowest: Nanos,
    pub untimed: Untimed,
}

/// A call that has met the condition.
#[derive(Debug)]
pub struct Hit {
    pub call: SingleCall,
    /// If not, it has taken at least as long as `call` says.
    pub is_timed: bool,
    pub resolution: Option<Nanos>,
}

/// Hears of each hit once it has been saved, on a thread of its own.
pub type OnHit = dyn Fn(&Hit, &Result<(PathBuf, Written)>) + Sync;

impl Session {
    /// Decodes until `hits` calls have met `condition`, and saves the trace around each.
    pub fn catch(
        self,
        jobs: NonZeroUsize,
        condition: Condition,
        hits: u32,
        output: &Path,
        on_hit: &OnHit,
    ) -> Result<(Finished, Watched)> {
        let Some(clock) = self.setup.clock() else {
            self.control.stop();
            self.record()?;
            bail!("--when needs the time of each call, and this trace has none; see the clock in `ptscope check`");
        };
        let history = History::start(&self.setup, HISTORY);
        let watching = Watching {
            jobs,
            interval: Duration::from_secs(1),
            selection: Selection::default(),
            detail: &RwLock::new(Detail::calls_of(&condition.function)),
            history: Some(history.clone()),
        };
        std::thread::scope(|scope| {
            let mut trigger = Trigger {
                scope,
                matcher: Matcher::new(condition.function),
                longer_than: condition.longer_than,
                wanted: hits,
                output,
                on_hit,
                clock,
                history,
                control: self.control.clone(),
                has_command: self.has_command,
                watched: Watched {
                    resolution: self.setup.resolution(),
                    is_whole: self.setup.filters.is_empty(),
                    ..Watched::default()
                },
                savers: Vec::new(),
            };
            let finished = self.watch(watching, &mut trigger);
            let has_failed = trigger.savers.into_iter().any(|saver| !stage::outcome(saver.join()));
            let mut finished = finished?;
            // The trigger itself stops tracing after its last hit.
            finished.caveats.gaps.retain(|gap| gap.cause != Cause::Stopped);
            Ok((finished, Watched { has_failed, ..trigger.watched }))
        })
    }
}

struct Trigger<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    matcher: Matcher,
    longer_than: Option<Nanos>,
    wanted: u32,
    output: &'env Path,
    on_hit: &'env OnHit,
    clock: Conversion,
    history: History,
    control: Control,
    /// A launched command runs on untraced after the last hit, and is waited for.
    has_command: bool,
    watched: Watched,
    /// Each says whether its hit was saved.
    savers: Vec<ScopedJoinHandle<'scope, bool>>,
}

impl Trigger<'_, '_> {
    fn save(&mut self, hit: Hit) {
        // This drops a trailing slash, which the number must not follow.
        let mut path = self.output.components().as_path().as_os_str().to_owned();
        if self.watched.hits > 1 {
            path.push(format!(".{}", self.watched.hits));
        }
        let cut = self.history.around(hit.call.start_ns..hit.call.end_ns + Nanos(1), RUN_UP);
        let on_hit = self.on_hit;
        self.savers.push(stage::spawn_in(self.scope, "save", move || {
            let saved = cut.save(path.as_ref());
            on_hit(&hit, &saved);
            saved.is_ok()
        }));
    }
}

impl Observer for Trigger<'_, '_> {
    fn call(&mut self, call: &Call, info: &mut ThreadInfo<'_>) {
        if self.watched.hits == self.wanted || !self.matcher.matches(call.function, info.catalog) {
            return;
        }
        self.watched.objects.clear();
        let age = call.age().map(|ticks| self.clock.span(ticks));
        let is_timed = call.fate == Fate::Ended;
        let seen = self.watched.functions.of(call.function, info.catalog);
        seen.untimed.add(call.fate);
        if is_timed {
            seen.timed += 1;
            seen.slowest = seen.slowest.max(age.unwrap_or_default());
        }
        if age <= self.longer_than {
            return;
        }
        self.watched.hits += 1;
        self.save(Hit { call: SingleCall::new(call, info, self.clock), is_timed, resolution: self.watched.resolution });
        match (self.watched.hits == self.wanted, self.has_command) {
            (true, true) => self.control.toggle().store(true, Ordering::Relaxed),
            (true, false) => self.control.stop(),
            (false, _) => {}
        }
    }

    fn object(&mut self, object: &Arc<Object>) {
        if self.watched.functions.all.is_empty() && self.watched.objects.len() < MAX_OBJECTS {
            self.watched.objects.push(Arc::clone(object));
        }
    }

    fn interval(&mut self, report: Report, _: Option<Nanos>) {
        self.watched.is_whole &= report.gaps.is_empty();
        self.watched.totals.trace_bytes += report.totals.trace_bytes;
        self.watched.totals.decoded_bytes += report.totals.decoded_bytes;
    }
}
