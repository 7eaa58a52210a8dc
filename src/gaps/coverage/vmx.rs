//! Blames a pause on whoever held VMX on at the time.

use std::ops::Range;

use crate::stream::{Cause, Gap, Holder};
use crate::units::Nanos;

/// The most by which VMX goes on before a virtual machine is announced, or off after it is gone.
pub const MAX_LAG: Nanos = Nanos(1_000_000_000);
/// The same lag as it usually is.
pub const USUAL_LAG: Nanos = Nanos(50_000_000);
/// How many holders a gap's detail names.
const MAX_NAMED: usize = 8;
/// How many holders a gap lists.
const MAX_HOLDERS: usize = 100;

/// A span of time in which something held VMX on, on a processor that cannot trace under it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VmxSpan {
    /// Ends at [`Nanos::NEVER`] while it lasts.
    pub time: Range<Nanos>,
    /// `None` if it is not a process that can be named.
    pub holder: Option<Holder>,
    /// `qemu (pid 12) has a KVM virtual machine`.
    pub description: String,
    pub remedy: String,
}

impl VmxSpan {
    pub fn is_open(&self) -> bool {
        self.time.end == Nanos::NEVER
    }

    fn is_within(&self, lag: Nanos, of: &Range<Nanos>) -> bool {
        self.time.start - lag <= of.end && of.start <= self.time.end + lag
    }
}

/// The gap for the part of `pause` that `spans` account for. Spans that overlap it are blamed before those near it.
pub fn blame(spans: &[VmxSpan], pause: &Range<Nanos>) -> Option<Gap> {
    let within = |lag: Nanos| spans.iter().filter(|span| span.is_within(lag, pause)).collect::<Vec<_>>();
    let mut blamed = within(Nanos(0));
    if blamed.is_empty() {
        blamed = within(MAX_LAG);
    }
    let first = blamed.iter().map(|span| span.time.start).min()?;
    let last = blamed.iter().map(|span| span.time.end).max()?;
    // The gap is the spans widened by the usual lag. It stays inside the pause, and is one lag long if that fits.
    let start = pause.start.max(first.min(pause.end) - USUAL_LAG);
    let end = pause.end.min(last.max(start) + USUAL_LAG);
    Some(Gap::vmx(&blamed).during(Some(start), Some(end)))
}

impl Gap {
    /// `spans` is not empty.
    pub(crate) fn vmx(spans: &[&VmxSpan]) -> Gap {
        let mut named: Vec<&str> = spans.iter().map(|span| span.description.as_str()).collect();
        named.dedup();
        let more = if named.len() > MAX_NAMED { ", and so do others" } else { "" };
        named.truncate(MAX_NAMED);
        let detail = format!("{}{more}, and this processor cannot trace while VMX is on", named.join(", "));
        let mut holders: Vec<Holder> = spans.iter().filter_map(|span| span.holder.clone()).take(MAX_HOLDERS).collect();
        holders.dedup();
        Gap { holders, ..Gap::new(Cause::Vmx, detail, spans.first().map_or("", |span| &span.remedy)) }
    }
}
