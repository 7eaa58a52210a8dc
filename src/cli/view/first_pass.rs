//! The first pass: the index, the timeline's summary, and the table and the flame graph of the whole selection.

use std::sync::{Arc, RwLock};

use super::overview::{Overview, Stage, finest_grid};
use super::viewer::Viewer;
use crate::analysis::timeline::{Summary, TimedGaps};
use crate::cli::crash::add_last_calls;
use crate::code::Object;
use crate::pipeline::Grain;
use crate::profile::Profile;
use crate::session::Recording;
use crate::stacks::{Calls, Detail, Grid, Observer, Slice, ThreadInfo, Wait};
use crate::stream::{Gap, ProbedCall};
use crate::units::Tsc;

/// The observer that fills the overview, while questions read it.
struct Filler<'a> {
    viewer: &'a Viewer,
    detail: &'a RwLock<Detail>,
    /// Whether unknown callers have ended the attempt to do with one pass.
    has_failed: bool,
}

impl Filler<'_> {
    fn tell_summary(&self, tell: impl FnOnce(&mut Summary)) {
        let overview = &mut *self.viewer.overview();
        tell(&mut overview.summary);
        if overview.origin.is_none() {
            overview.origin =
                self.viewer.recording.setup.nanos(overview.summary.time.as_ref().map(|time| *time.start()));
        }
        if let Some(coarser) = overview.summary.make_room()
            && let Calls::Drawn(Some(grid)) =
                &mut self.detail.write().expect("nothing panics while it holds the lock").calls
        {
            *grid = coarser;
        }
    }
}

impl Observer for Filler<'_> {
    fn enter(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        self.tell_summary(|summary| summary.enter(slice, info));
    }

    fn exit(&mut self, slice: &Slice, info: &mut ThreadInfo<'_>) {
        self.tell_summary(|summary| summary.exit(slice, info));
    }

    fn wait(&mut self, wait: &Wait, info: &mut ThreadInfo<'_>) {
        self.tell_summary(|summary| summary.wait(wait, info));
    }

    fn count_calls(&mut self, time: Tsc, calls: u64, info: &mut ThreadInfo<'_>) {
        self.tell_summary(|summary| summary.count_calls(time, calls, info));
    }

    fn unknown_callers(&mut self) {
        self.has_failed = self.viewer.overview().stage == Stage::Decoding;
    }

    fn wants_more(&self) -> bool {
        !self.has_failed
    }

    fn gap(&mut self, gap: &Gap) {
        self.viewer.overview().gaps.add(gap);
    }

    fn probed_call(&mut self, call: &ProbedCall) {
        self.viewer.overview().hit.get_or_insert_with(|| call.clone());
    }

    fn object(&mut self, object: &Arc<Object>) {
        self.viewer.overview().catalog.add(Arc::clone(object));
    }
}

impl Viewer {
    /// The workers cannot tell which of the calls that they keep back are in a region, so there they keep none back.
    pub fn detail_for(&self, grid: Option<Grid>) -> Detail {
        Detail::drawn(grid.filter(|_| !self.recording.has_region()))
    }

    /// `None` if the index has to come first.
    fn decode_once(&self) -> Option<Profile> {
        let detail = &RwLock::new(self.detail_for(Some(finest_grid(&self.recording.setup))));
        let mut filler = Filler { viewer: self, detail, has_failed: false };
        let may_try = self.is_all_selected() && self.recording.can_be_read_again();
        may_try.then(|| self.recording.decode_and_index(self.jobs(), Grain::COARSE, detail, &mut filler)).flatten()
    }

    fn is_all_selected(&self) -> bool {
        let Recording { selection, setup, .. } = &self.recording;
        selection.is_everything() && !selection.needs_stacks(setup) && selection.visibility.is_none()
    }

    fn make_index(&self) {
        let (setup, origin) = (&self.recording.setup, self.overview().origin);
        *self.overview() = Overview { stage: Stage::FindingCallers, origin, ..Overview::new(&self.recording) };
        let (grain, detail) = (Grain::of(&self.detail_for(Some(finest_grid(setup)))), &RwLock::new(Detail::FUNCTIONS));
        if self.is_all_selected() {
            self.recording.decode_and_index(
                self.jobs(),
                grain,
                detail,
                &mut Filler { viewer: self, detail, has_failed: false },
            );
        }
        let first = self.recording.index(self.jobs(), grain).starts.time.as_ref().map(|time| *time.start());
        if self.recording.selection.time.is_some() {
            self.overview().origin = setup.nanos(first.max(Some(self.recording.selection.window(setup).start)));
        }
    }

    fn decode_in_two_passes(&self) -> Profile {
        self.make_index();
        let grid = finest_grid(&self.recording.setup);
        let mut overview = self.overview();
        overview.summary.begin_again(grid);
        (overview.stage, overview.gaps) = (Stage::DecodingAgain, TimedGaps::default());
        drop(overview);
        let detail = &RwLock::new(self.detail_for(Some(grid)));
        self.recording.decode_changing(self.jobs(), detail, &mut Filler { viewer: self, detail, has_failed: false })
    }

    pub fn make_overview(&self) {
        let mut profile = self.decode_once().unwrap_or_else(|| self.decode_in_two_passes());
        self.input.tell_unused(&mut profile);
        let mut overview = self.overview();
        overview.summary.finish();
        overview.origin = overview.origin.or(overview.gaps.time().map(|time| *time.start()));
        (overview.stage, overview.patched) = (Stage::Summing, std::mem::take(&mut profile.patched));
        drop(overview);

        if self.naming.inline {
            profile = self.recording.decode(self.jobs(), Detail::LINES, &mut ());
        }
        let mut span = self.span_of(profile, None);
        add_last_calls(&mut span.report, &self.recording, self.jobs());
        self.whole.get_or_init(|| Arc::new(span));
        self.overview().stage = Stage::Complete;
    }
}
