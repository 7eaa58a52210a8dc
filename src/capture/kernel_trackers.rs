//! The CPU-wide events that report changes to the kernel's own code, and what its scheduler and signals do to threads.
//!
//! Events of single threads would not hear of a waker that is not traced, and would make each fork slow.

use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use super::sys::PerfEvent;
use super::tracepoints::Tracepoints;
use crate::privilege::Tracepoint;
use crate::stream::wire::Layout;
use crate::units::Cpu;

#[derive(Debug)]
pub struct KernelTrackers {
    pokes: perf_event_attr,
    /// Those that tracefs has.
    tracepoints: Vec<(Tracepoint, perf_event_attr)>,
}

impl KernelTrackers {
    /// They get the clock of `tracker`, whose rings they share.
    pub fn new(tracepoints: &Tracepoints, tracker: &perf_event_attr) -> KernelTrackers {
        let mut common = perf_event_attr { sample_type: Layout::OURS.0, ..Default::default() };
        common.sample_period = 1;
        common.set_sample_id_all(1);
        common.set_disabled(1);
        common.set_use_clockid(tracker.use_clockid());
        common.clockid = tracker.clockid;
        let mut pokes =
            perf_event_attr { type_: abi::PERF_TYPE_SOFTWARE, config: abi::PERF_COUNT_SW_DUMMY.into(), ..common };
        pokes.set_ksymbol(1);
        pokes.set_text_poke(1);
        KernelTrackers { pokes, tracepoints: tracepoints.attrs(common) }
    }

    /// The events of `cpu`, which write to the rings of `owner`, and whether the modules' tracepoints are among them.
    pub fn open(&self, cpu: Cpu, owner: &PerfEvent) -> nix::Result<(Vec<PerfEvent>, bool)> {
        let open = |attr: &perf_event_attr| -> nix::Result<PerfEvent> {
            let event = PerfEvent::open(attr, None, Some(cpu))?;
            event.share_rings(owner)?;
            Ok(event)
        };
        let mut trackers = Vec::new();
        let mut of_modules = 0;
        for (tracepoint, attr) in &self.tracepoints {
            let Ok(event) = open(attr) else { continue };
            // The collector drops whatever a filter would have.
            let _ = tracepoint.filter().map(|filter| event.set_filter(filter));
            of_modules += usize::from(Tracepoint::OF_MODULES.contains(tracepoint));
            trackers.push(event);
        }
        let has_modules = of_modules == Tracepoint::OF_MODULES.len();
        match open(&self.pokes) {
            Ok(event) => trackers.push(event),
            // Before Linux 5.9 there are no TEXT_POKE records.
            Err(Errno::EINVAL) => {}
            Err(errno) => return Err(errno),
        }
        Ok((trackers, has_modules))
    }
}
