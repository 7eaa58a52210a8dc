//! Waits for calls that meet a condition, and saves the trace around each.
//!
//! Probes find them where they can (`probed`), and the decoders until then or instead (`decoded`). `hits` saves them.

mod decoded;
mod hits;
mod probed;
mod watched;

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{OnceLock, RwLock};
use std::time::Duration;

use anyhow::{Result, bail};

pub use hits::{Hit, Length, OnHit};
pub use watched::{Seen, Watched};

use crate::capture::{Batch, Command, Condition};
use crate::session::{Finished, History, Session, Watching};
use crate::stacks::{Detail, Selection};
use crate::stage::{self, queue};
use crate::stream::Cause;
use decoded::Decoded;
use hits::Hits;
use probed::Probed;

/// How much of the stream a trigger holds while it decodes. That has to cover the slow call and the decoders' backlog.
const HISTORY: usize = 192 << 20;
/// The same once it holds side-band alone.
const SIDEBAND_HISTORY: usize = 64 << 20;

impl Session {
    /// Traces until `wanted` calls have met `condition`, and saves the trace around each.
    pub fn catch(
        self,
        jobs: NonZeroUsize,
        condition: &Condition,
        wanted: u32,
        output: &Path,
        on_hit: &OnHit,
    ) -> Result<(Finished, Watched)> {
        let Some(clock) = self.setup.clock() else {
            self.control.stop();
            self.record()?;
            bail!("--when needs the time of each call, and this trace has none; see the clock in `ptscope check`");
        };
        let history = History::start(&self.setup, HISTORY);
        let detail = &RwLock::new(Detail::calls_of(&condition.function));
        let (interval, selection) = (Duration::from_secs(1), Selection::default());
        let watching = Watching { jobs, interval, selection, detail, history: Some(history.clone()) };
        let (control, has_command) = (self.control.clone(), self.has_command);
        // A launched command runs on untraced after the last hit, and is waited for.
        let end = move || if has_command { control.post(Command::Disarm) } else { control.stop() };
        let hits = Hits::new(&self.setup, condition, jobs, wanted, output, on_hit);
        let (finds, found) = queue::new();
        let armed_since = OnceLock::new();
        let mut decoded = Decoded::new(&self.setup, clock, condition, wanted, &history, finds.clone(), &armed_since);
        let mut probed = Probed::new(condition, &history, finds);
        let mut unwatched = BTreeSet::new();
        std::thread::scope(|scope| {
            let saver = stage::spawn_in(scope, "save", || hits.run(found, end));
            let finished = self.watch_with(watching, &mut decoded, |batch| match batch {
                Batch::Armed(since) => drop(armed_since.set(since)),
                Batch::Unwatched(why) => drop(unwatched.insert(why)),
                Batch::Undecoded => history.shrink(SIDEBAND_HISTORY),
                Batch::Calls(calls) => probed.count(calls),
                Batch::Candidate(candidate) => probed.pass_on(*candidate),
                Batch::Round(_) => {}
            });
            let mut watched = Watched { is_probed: armed_since.get().is_some(), unwatched, ..decoded.finish() };
            watched.add(probed.finish());
            watched.add(stage::outcome(saver.join()));
            let mut finished = finished?;
            watched.is_whole &= finished.caveats.gaps.is_empty();
            if watched.hits == wanted {
                // The trigger itself has stopped tracing, and nothing more was wanted.
                finished.caveats.gaps.retain(|gap| gap.cause != Cause::Stopped);
                watched.unwatched.clear();
                watched.dropped = 0;
            }
            Ok((finished, watched))
        })
    }
}
