//! What all answers share: the recording, its overview, and the locks that long work takes.

use std::num::NonZeroUsize;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use anyhow::{Context, Result, ensure};

use super::overview::Overview;
use crate::analysis::timeline::Axis;
use crate::analysis::{FlameBar, Weight};
use crate::cli::input::{Input, clock};
use crate::cli::names::Naming;
use crate::code::{Catalog, Function};
use crate::pipeline::{Index, Work};
use crate::profile::Report;
use crate::session::Recording;
use crate::units::{Nanos, Tsc};

/// It is far smaller than the profile that it comes from.
pub struct Span {
    /// `None` for the whole selection.
    pub time: Option<Range<Nanos>>,
    pub report: Report,
    /// By the name of their weight.
    pub flames: Vec<(&'static str, Weight, Vec<FlameBar>)>,
}

pub struct Viewer {
    pub recording: Recording,
    pub input: Input,
    pub naming: Naming,
    overview: Mutex<Overview>,
    /// That of the whole selection, once the overview is complete.
    pub whole: OnceLock<Arc<Span>>,
    /// The last other span that was asked for.
    pub last_span: Mutex<Option<Arc<Span>>>,
    /// For lines. Reading DWARF can take seconds, so the overview's own catalog is kept from it.
    pub sources: Mutex<Option<Catalog>>,
    /// The long work that is going on, and the time that it goes through.
    pub long_work: Mutex<Option<(Arc<Work>, Range<Tsc>)>>,
    /// Each decode has its own memory, so there is one of each kind at a time.
    long_decode: Mutex<()>,
    pub window_decode: Mutex<()>,
}

/// A question that has failed leaves nothing half done that would mislead the next.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Viewer {
    pub fn new(recording: Recording, input: Input, naming: Naming) -> Viewer {
        Viewer {
            overview: Overview::new(&recording).into(),
            recording,
            input,
            naming,
            whole: OnceLock::new(),
            last_span: Mutex::default(),
            sources: Mutex::default(),
            long_work: Mutex::default(),
            long_decode: Mutex::default(),
            window_decode: Mutex::default(),
        }
    }

    pub fn jobs(&self) -> NonZeroUsize {
        self.input.decoding.jobs()
    }

    pub fn overview(&self) -> MutexGuard<'_, Overview> {
        lock(&self.overview)
    }

    /// Gives the span of the whole selection.
    pub fn wait_for_overview(&self) -> &Arc<Span> {
        self.whole.wait()
    }

    /// Waits for the overview.
    pub fn index(&self) -> &Index {
        self.wait_for_overview();
        self.recording.index_if_made().expect("the overview has made it")
    }

    pub fn axis(&self) -> Result<Axis> {
        /// For a trace that has only a TSC packet now and then.
        const USUAL_STEP: Nanos = Nanos(1000);
        let clock = clock(&self.recording, "a timeline")?;
        let origin = self.overview().origin.context("nothing that has a time has been decoded")?;
        Ok(Axis { clock, origin, step: self.recording.setup.resolution().unwrap_or(USUAL_STEP) })
    }

    /// The time in which anything that is selected has run.
    pub fn extent(&self) -> Range<Tsc> {
        let time = self.overview().summary.time.clone();
        time.map_or(Tsc::ALWAYS, |time| *time.start()..*time.end())
    }

    /// The part of the selection that lies in `time`.
    pub fn during(&self, time: Range<Nanos>, work: &Arc<Work>) -> Result<Recording> {
        let selected = self.recording.selection.time.clone().unwrap_or(Nanos(0)..Nanos::NEVER);
        let start = time.start.max(selected.start);
        Ok(self.recording.doing(work).during(start..time.end.min(selected.end).max(start))?)
    }

    /// Calls `decode` once no other long work goes on, and lets the page see how far `work` is through `time`.
    pub fn at_length<T>(&self, work: &Arc<Work>, time: Range<Tsc>, decode: impl FnOnce() -> Result<T>) -> Result<T> {
        self.wait_for_overview();
        let _alone = lock(&self.long_decode);
        ensure!(!work.is_abandoned(), "abandoned");
        *lock(&self.long_work) = Some((Arc::clone(work), time));
        let result = decode();
        *lock(&self.long_work) = None;
        ensure!(!work.is_abandoned(), "abandoned");
        result
    }

    /// What to call a function where there is little room.
    pub fn label(&self, function: &Function) -> String {
        if self.naming.full_names { function.name.text.to_string() } else { function.name.shortest() }
    }
}
