//! `record --when`: waits for calls that meet a condition, and saves the trace around each.
//!
//! Probes time the calls where they can, and nothing is decoded (`probed`). `arming` sets them, on the thread
//! `pt-probe`, and `calls` pairs their samples. Until they are set, or instead, the live decode times the calls
//! (`decoded`). `hits` holds each candidate against its trace, and saves it.

mod arming;
mod budget;
mod calls;
mod condition;
mod cost;
mod decoded;
mod finder;
mod hits;
mod news;
mod plan;
mod probed;
mod tail;
mod waiting;
mod watched;

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::{Arc, OnceLock, RwLock};
use std::time::Duration;

use anyhow::{Result, bail};
pub use condition::Condition;
use crossbeam::channel::{Sender, unbounded};
use decoded::Decoded;
use hits::{Find, Hits};
pub use hits::{Hit, Length, OnHit};
pub use news::{News, Unwatched};
use probed::Probed;
use waiting::Waiting;
pub use watched::{Seen, Watched};

use crate::capture::{Command, Control, Keep, Request, Retainer};
use crate::pt::clock::Conversion;
use crate::recording::Destination;
use crate::session::{Finished, History, Session, Watching};
use crate::stacks::{Detail, Selection};
use crate::stage::{self, queue};
use crate::stream::Cause;
use crate::units::Nanos;

/// How much of the stream a trigger holds while it decodes. That has to cover the slow call and the decoders' backlog.
const HISTORY: usize = 192 << 20;
/// How often the live decode hands on what it has found.
const INTERVAL: Duration = Duration::from_secs(1);

/// Tracing is under way, and waits for a hit.
pub struct Trigger<'a> {
    pub session: Session,
    condition: &'a Condition,
    output: &'a Path,
    control: Control,
    has_command: bool,
    clock: Conversion,
    history: History,
    finds: (queue::Sender<Find>, queue::Receiver<Find>),
    /// Calls that begin from this time on are timed by probes.
    armed_since: Arc<OnceLock<Nanos>>,
}

impl<'a> Trigger<'a> {
    /// As [`Session::start`]. The first hit will be saved at `output`.
    pub fn start(
        request: Request,
        condition: &'a Condition,
        output: &'a Path,
        news: Sender<News>,
        control: &Control,
    ) -> Result<Trigger<'a>> {
        let (has_command, has_probes) = (!request.command.is_empty(), !request.software);
        let request = Request { keep: Keep::Retained, interval: Some(INTERVAL), ..request };
        let opened = Session::open(request, None, Some(output), control)?;
        // A place that will not do must show now, and not at the first hit.
        Destination::prepare(output)?;
        let setup = opened.setup().clone();
        let Some(clock) = setup.clock() else {
            bail!("--when needs the time of each call, and this trace has none; see the clock in `ptscope check`");
        };
        let (history, finds, armed_since) = (History::start(&setup, HISTORY), queue::new(), Arc::default());
        if !has_probes {
            let _ = news.send(News::Refused { reason: "--software has no probes".into(), is_decoded: true });
        }
        let probed = has_probes.then(|| -> Box<dyn Retainer> {
            let (updates, from_arming) = unbounded();
            Box::new(Probed {
                waiting: Waiting::new(condition.limit(), news.clone(), from_arming, Arc::clone(&armed_since)),
                pattern: condition.function.clone(),
                setup,
                control: control.clone(),
                news,
                history: history.clone(),
                finds: finds.0.clone(),
                updates,
                arming: None,
            })
        });
        let (session, control) = (opened.start(probed)?, control.clone());
        Ok(Trigger { session, condition, output, control, has_command, clock, history, finds, armed_since })
    }

    /// Traces until `wanted` calls have met the condition, and saves the trace around each.
    pub fn catch(self, jobs: NonZeroUsize, wanted: u32, on_hit: &OnHit) -> Result<(Finished, Watched)> {
        let Trigger { session, condition, output, control, has_command, clock, history, finds, armed_since } = self;
        let detail = &RwLock::new(Detail::calls_of(&condition.function));
        let selection = Selection::default();
        let watching = Watching { jobs, interval: INTERVAL, selection, detail, history: Some(history.clone()) };
        // A launched command runs on untraced after the last hit, and is waited for.
        let end = move || if has_command { control.post(Command::Disarm) } else { control.stop() };
        let hits = Hits::new(&session.setup, condition, jobs, wanted, output, on_hit);
        let (finds, found) = finds;
        let mut decoded = Decoded::new(&session.setup, clock, condition, wanted, &history, finds, &armed_since);
        std::thread::scope(|scope| {
            let saver = stage::spawn_in(scope, "save", || hits.run(found, end));
            let finished = session.watch(watching, &mut decoded);
            let mut watched = Watched { is_probed: armed_since.get().is_some(), ..decoded.finish() };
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
