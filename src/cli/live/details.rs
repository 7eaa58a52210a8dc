//! Decodes the last stretch again, for one function's instructions, callers and callees, or for its slowest call.

use std::num::NonZeroUsize;
use std::sync::{Arc, Weak};

use crate::analysis::{Comparer, annotations, relatives};
use crate::cli::chain::Follower;
use crate::cli::names::Naming;
use crate::code::Pattern;
use crate::session::{Recording, StreamSource};
use crate::stacks::{Detail, Selection};
use crate::stream::{Record, Setup, footprint};
use crate::view::chain::Context;
use crate::view::explanation;
use crate::view::screen::Details;

/// The slowest call of `function` in `recording`, as `explain` gives it.
pub fn explanation_lines(recording: &Recording, function: &str, jobs: NonZeroUsize, naming: Naming) -> Vec<String> {
    let Some(clock) = recording.setup.clock() else { return vec!["this trace has no times".into()] };
    let mut comparer = Comparer::new(Pattern::exact(function), clock, recording.setup.resolution());
    let naming = Naming { inline: false, ..naming };
    let mut profile = recording.decode(jobs, Detail::ALL_CALLS, &mut comparer);
    let Some(mut comparison) = comparer.finish(&mut profile.catalog) else {
        return vec![format!("no call of {function} begins in the last stretch; `record --when` waits for one")];
    };
    Follower { recording, jobs, naming }.follow(&mut comparison);
    let context = Context { input: None, function, has_kernel: recording.setup.traces_kernel, has_guests: false };
    let mut lines = explanation::lines(&comparison, &naming.report(&mut profile, false), &context);
    lines.push("this is the last stretch; w saves it, and `record --when` waits for a slower call".into());
    lines
}

/// How much of each ring is decoded again.
pub const DETAIL_BYTES: usize = 2 << 20;

pub struct Inspection {
    pub function: String,
    pub selection: Selection,
    pub jobs: NonZeroUsize,
    /// Dangles once the user has left the page.
    pub page: Weak<()>,
}

impl Inspection {
    /// Tells `progress` of each further percent. `None` if the user has left the page meanwhile.
    pub fn run(
        self,
        setup: &Setup,
        records: Vec<Record>,
        progress: impl Fn(u8) + Send + Sync + 'static,
    ) -> Option<Details> {
        let total = footprint(&records);
        let percent = move |bytes: usize| (100 * bytes / total) as u8;
        let (page, progress) = (Weak::clone(&self.page), Arc::new(progress));
        let pass = move || {
            let (page, progress, mut read) = (Weak::clone(&page), Arc::clone(&progress), 0);
            records.clone().into_iter().take_while(move |_| page.strong_count() != 0).inspect(move |record| {
                let before = percent(read);
                read += record.footprint();
                if percent(read) != before {
                    progress(percent(read));
                }
            })
        };
        let recording = Recording::new(setup.clone(), StreamSource::of(pass)).selecting(self.selection);
        let mut profile = recording.decode(self.jobs, Detail::STACKS.with_instructions(), &mut ());
        self.page.upgrade()?;
        let pattern = Pattern::exact(&self.function);
        let annotation = annotations(&mut profile, &pattern).into_iter().next();
        Some(Details { relatives: relatives(&mut profile, &pattern), annotation })
    }
}
