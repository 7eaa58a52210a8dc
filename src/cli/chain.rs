//! Follows the waits of an explained call from thread to thread. Each step decodes that thread's part again.

use std::num::NonZeroUsize;
use std::ops::Range;

use super::names::Naming;
use crate::analysis::{Comparison, Goroutines, OtherThread, WaitKind};
use crate::code::Pattern;
use crate::profile::Profile;
use crate::session::Recording;
use crate::stacks::{Detail, Selection};
use crate::units::Nanos;

/// So many of a call's waits are followed, each through so many threads.
const MAX_WAITS: usize = 3;
const MAX_LINKS: usize = 8;
/// The trace has a wake-up within a few timing packets of its record. Without those, it is looked for this near.
const NEAR: Nanos = Nanos(50_000);

pub struct Follower<'a> {
    pub recording: &'a Recording,
    pub jobs: NonZeroUsize,
    pub naming: Naming,
}

impl Follower<'_> {
    pub fn follow(&self, Comparison { waits, longest_park, parked, .. }: &mut Comparison) {
        for waiting in waits.iter_mut().take(MAX_WAITS) {
            self.follow_chain(waiting.kind, waiting.thread.as_mut(), waiting.longest_ns.clone());
        }
        if let Some((park, clock)) = longest_park.clone().zip(self.recording.setup.clock())
            && self.recording.can_be_read_again()
        {
            let mut goroutines = Goroutines::new(park, clock);
            let whole = self.recording.clone().selecting(Selection::default());
            let mut profile = whole.decode(self.jobs, Detail::ALL_CALLS, &mut goroutines);
            *parked = goroutines.chain(&mut profile.catalog);
        }
        if let Some(link) = parked {
            self.follow_chain(link.kind, link.thread.as_mut(), link.time_ns.clone());
        }
    }

    fn follow_chain(&self, mut kind: WaitKind, mut next: Option<&mut OtherThread>, mut time: Range<Nanos>) {
        for _ in 0..MAX_LINKS {
            let Some(thread) = next else { return };
            let detail = if self.naming.inline { Detail::LINES } else { Detail::STACKS };
            if let Some(mut profile) = self.decode(thread, time.clone(), detail) {
                let report = self.naming.report(&mut profile, false);
                thread.add_work(&mut profile, report, &time);
            }
            let near = self.recording.setup.resolution().map_or(NEAR, |step| Nanos(2 * step.0 + 1000));
            if kind == WaitKind::Blocked
                && let Some(mut profile) = self.decode(thread, time.end - near..time.end + near, Detail::STACKS)
            {
                thread.add_wake_up(&mut profile);
            }
            let Some(link) = &mut thread.wait else { return };
            (kind, time, next) = (link.kind, link.time_ns.clone(), link.thread.as_mut());
        }
    }

    fn decode(&self, thread: &OtherThread, time: Range<Nanos>, detail: Detail) -> Option<Profile> {
        let spaces = if self.recording.setup.vcpus.is_empty() { &[] } else { &thread.spaces()[..] };
        let mut part = self.recording.of_one_thread(thread.tid, spaces, time)?;
        part.selection.under = thread.goroutine.as_deref().map(Pattern::exact);
        Some(part.decode(self.jobs, detail, &mut ()))
    }
}
