//! What works beside the drain, on its thread, while the trace is left in the rings.

use anyhow::Result;

use super::retained::Retained;
use crate::capture::batches::Batch;
use crate::capture::files::MappedFiles;
use crate::capture::probes::Launched;
use crate::capture::scope::Scope;
use crate::capture::sys::PerfEvent;
use crate::stream::Record;
use crate::units::Cpu;

/// What is about to be traced.
pub struct Target<'a> {
    pub scope: Scope,
    pub child: Option<Launched>,
    /// The events whose rings can take further events' samples.
    pub ring_owners: Vec<(Cpu, PerfEvent)>,
    pub files: MappedFiles,
    /// The records of what exists already.
    pub first: &'a [Record],
    /// Whether the events stay off until the retainer asks for them.
    pub awaits_enable: bool,
}

/// Decides which trace is worth keeping. None of its calls may wait, apart from `start` and `finish`.
pub trait Retainer: Send {
    /// Returns once a launched command may be let go.
    fn start(&mut self, target: Target<'_>) -> Result<()>;

    /// Called after each pass. It takes its own samples out of `round`. The collector gets the batches that it returns
    /// after that round.
    fn follow(&mut self, round: &mut Vec<Record>, rings: &mut Retained<'_>) -> Vec<Batch>;

    /// Whether it needs the next pass soon.
    fn is_busy(&self) -> bool;

    /// Tracing is off for good, although the command runs on.
    fn disarm(&mut self);

    /// `has_descendants` if the command has ended and left processes behind.
    fn finish(self: Box<Self>, has_descendants: bool);
}
