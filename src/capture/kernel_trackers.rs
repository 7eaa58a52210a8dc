//! The CPU-wide events that report changes to the kernel's own code.

use std::os::fd::AsRawFd;

use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use super::sys::{PerfEvent, mount_tracefs};
use crate::stream::wire::Layout;
use crate::units::Cpu;

#[derive(Debug)]
pub struct KernelTrackers {
    pokes: perf_event_attr,
    /// The tracepoints of a module's load and its end, where tracefs has them.
    modules: [Option<perf_event_attr>; 2],
}

impl KernelTrackers {
    pub fn new() -> KernelTrackers {
        let mut common = perf_event_attr { sample_type: Layout::OURS.0, ..Default::default() };
        common.sample_period = 1;
        common.set_sample_id_all(1);
        common.set_disabled(1);
        let mut pokes =
            perf_event_attr { type_: abi::PERF_TYPE_SOFTWARE, config: abi::PERF_COUNT_SW_DUMMY.into(), ..common };
        pokes.set_ksymbol(1);
        pokes.set_text_poke(1);
        let mount = std::cell::LazyCell::new(|| mount_tracefs().ok());
        let tracepoint = |name: &str| {
            let read = |root: String| std::fs::read_to_string(format!("{root}/events/module/{name}/id")).ok();
            let id = read("/sys/kernel/tracing".into())
                .or_else(|| read(format!("/proc/self/fd/{}", mount.as_ref()?.as_raw_fd())))?;
            let sample_type = Layout::OURS.0 | u64::from(abi::PERF_SAMPLE_RAW);
            Some(perf_event_attr {
                type_: abi::PERF_TYPE_TRACEPOINT,
                config: id.trim().parse().ok()?,
                sample_type,
                ..common
            })
        };
        let modules = ["module_load", "module_free"].map(tracepoint);
        KernelTrackers { pokes, modules }
    }

    /// The events of `cpu`, which write to the rings of `owner`, and whether the modules' tracepoints are among them.
    pub fn open(&self, cpu: Cpu, owner: &PerfEvent) -> nix::Result<(Vec<PerfEvent>, bool)> {
        let open = |attr: &perf_event_attr| -> nix::Result<PerfEvent> {
            let event = PerfEvent::open(attr, None, Some(cpu))?;
            event.share_rings(owner)?;
            Ok(event)
        };
        let mut trackers: Vec<PerfEvent> = self.modules.iter().flatten().filter_map(|attr| open(attr).ok()).collect();
        let has_modules = trackers.len() == self.modules.len();
        match open(&self.pokes) {
            Ok(event) => trackers.push(event),
            // Before Linux 5.9 there are no TEXT_POKE records.
            Err(Errno::EINVAL) => {}
            Err(errno) => return Err(errno),
        }
        Ok((trackers, has_modules))
    }
}
