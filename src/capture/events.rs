//! Opens the events that a target needs, with one pair of rings for each CPU.
//!
//! Each thread, or each whole CPU, has two events: the PT event, and a dummy event, its tracker, for side-band
//! records. Those must go on while a full ring keeps the PT event disabled.

use std::collections::BTreeSet;
use std::os::fd::AsRawFd;

use anyhow::{Result, bail};
use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use super::ring::{PAGE_SIZE, Rings};
use super::sys::{PerfEvent, mount_tracefs};
use super::{Request, Scope, filter, synthesize};
use crate::host::{Host, Pmu, Refusal};
use crate::pt::config::Config;
use crate::stream::wire::Layout;
use crate::stream::{Setup, Switches};
use crate::units::{Cpu, Pid, Tid};

const DEFAULT_AUX_SIZE: usize = 16 << 20;
/// The most that Broadwell allows.
const DEFAULT_SNAPSHOT_SIZE: usize = 4 << 20;
/// The default shrinks to keep all rings within this, and further if the kernel refuses.
const MAX_DEFAULT_TOTAL: usize = 512 << 20;
const MIN_DEFAULT_AUX_SIZE: usize = 32 << 10;

/// The events on one CPU.
#[derive(Debug)]
pub struct CpuEvents {
    pub cpu: Cpu,
    pub rings: Rings,
    /// The PT events, with the thread that each follows. Empty on a CPU that is only watched for mappings.
    pub traces: Vec<(Option<Tid>, PerfEvent)>,
    pub trackers: Vec<PerfEvent>,
    /// CPU-wide events that report changes to the kernel's code.
    pub kernel_trackers: Vec<PerfEvent>,
}

impl CpuEvents {
    /// The event whose rings the others share.
    fn ring_owner(&self) -> &PerfEvent {
        self.traces.first().map_or(&self.trackers[0], |(_, owner)| owner)
    }
}

#[derive(Debug)]
pub struct PerfEvents {
    pub cpus: Vec<CpuEvents>,
    pub aux_size: usize,
    /// Whether modules are announced as they come and go.
    pub has_module_events: bool,
}

/// What to open, at one size of ring.
struct Plan {
    trace: perf_event_attr,
    tracker: perf_event_attr,
    data_size: usize,
    aux_size: usize,
    online: Vec<Cpu>,
    traced: Vec<Cpu>,
    overwrites: bool,
}

impl PerfEvents {
    /// Everything is left disabled. The error may be a [`Refusal`].
    /// `child` is the launched command, held before its exec.
    pub fn open(request: &Request, child: Option<Pid>) -> Result<(Setup, PerfEvents)> {
        let host = Host::this_machine();
        let processor = host.processor().unwrap_or_default();
        let pmu = host.pmu().ok_or(Refusal::NoDevice)?;
        let online = host.online_cpus().ok_or(Refusal::NoDevice)?;
        let traced = match &request.scope {
            Scope::Cpus(Some(cpus)) => cpus.clone(),
            _ => online.clone(),
        };
        if let Some(cpu) = traced.iter().find(|cpu| !online.contains(cpu)) {
            bail!("CPU {cpu} is not online; see /sys/devices/system/cpu/online for those that are");
        }

        let share = 1 << (MAX_DEFAULT_TOTAL / traced.len()).ilog2();
        let default_size = if request.snapshot { DEFAULT_SNAPSHOT_SIZE } else { DEFAULT_AUX_SIZE };
        let mut aux_size = request.aux_size.unwrap_or(default_size.min(share));
        let (config, mut cpus) = loop {
            let config = Config::choose(&request.terms, &pmu.caps, aux_size)?;
            match Plan::new(request, &pmu, config, aux_size, &online, &traced).open(&request.scope, child) {
                Err(Refusal::Map(_)) if request.aux_size.is_none() && aux_size > MIN_DEFAULT_AUX_SIZE => aux_size /= 2,
                result => break (config, result?),
            }
        };
        tracing::debug!(
            "opened intel_pt/{config}/ with {aux_size} bytes of trace buffer for each of {} CPUs",
            traced.len()
        );
        let filters = filter::resolve(request, &pmu.caps)?;
        filter::apply(&filters, cpus.iter().flat_map(|events| &events.traces).map(|(_, trace)| trace))?;
        let has_module_events = request.kernel && watch_kernel(&mut cpus)?;
        let setup = Setup {
            pmu_type: pmu.kind,
            conversion: cpus.first().and_then(|events| events.rings.conversion()),
            rates: pmu.rates,
            switches: if matches!(request.scope, Scope::Cpus(_)) { Switches::CpuWide } else { Switches::PerTask },
            cpu_id: processor.id(),
            traces_kernel: request.kernel,
            is_snapshot: request.snapshot,
            filters,
            guest_code: request.guest_code,
            ..Setup::new(config, request.describe_target())
        };
        Ok((setup, PerfEvents { cpus, aux_size, has_module_events }))
    }
}

/// Adds the events that follow the kernel's own code. Returns whether the modules' tracepoints are among them.
fn watch_kernel(cpus: &mut [CpuEvents]) -> Result<bool, Refusal> {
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
    let mut has_modules = true;
    for events in cpus {
        let open = |attr: &perf_event_attr| -> nix::Result<PerfEvent> {
            let event = PerfEvent::open(attr, None, Some(events.cpu))?;
            event.share_rings(events.ring_owner())?;
            Ok(event)
        };
        let mut trackers: Vec<PerfEvent> = modules.iter().flatten().filter_map(|attr| open(attr).ok()).collect();
        has_modules &= trackers.len() == modules.len();
        match open(&pokes) {
            Ok(event) => trackers.push(event),
            // Before Linux 5.9 there are no TEXT_POKE records.
            Err(Errno::EINVAL) => {}
            Err(errno) => return Err(Refusal::Open(errno)),
        }
        events.kernel_trackers = trackers;
    }
    Ok(has_modules)
}

impl Plan {
    fn new(request: &Request, pmu: &Pmu, config: Config, aux_size: usize, online: &[Cpu], traced: &[Cpu]) -> Plan {
        let data_size = aux_size.clamp(128 << 10, 1 << 20);
        let mut common = perf_event_attr { sample_type: Layout::OURS.0, ..Default::default() };
        common.sample_period = 1;
        common.wakeup_watermark = data_size as u32 / 4;
        common.set_watermark(1);
        common.set_sample_id_all(1);
        common.set_exclude_kernel(1);
        common.set_exclude_hv(1);
        common.set_disabled(1);
        common.set_inherit(matches!(request.scope, Scope::Command | Scope::Processes(_)).into());

        // A flush does not reach inherited events. They publish at the watermark, so a live view needs it low.
        let max_watermark = if request.interval.is_some() { 128 << 10 } else { 1 << 20 };
        let aux_watermark = (aux_size / 4).clamp(PAGE_SIZE, max_watermark) as u32;
        let mut trace = perf_event_attr { type_: pmu.kind, config: config.0, aux_watermark, ..common };
        trace.set_exclude_kernel((!request.kernel).into());
        trace.set_enable_on_exec((request.scope == Scope::Command).into());

        let mut tracker =
            perf_event_attr { type_: abi::PERF_TYPE_SOFTWARE, config: abi::PERF_COUNT_SW_DUMMY.into(), ..common };
        tracker.set_mmap(1);
        tracker.set_mmap2(1);
        tracker.set_build_id(1);
        tracker.set_comm(1);
        tracker.set_comm_exec(1);
        tracker.set_task(1);
        Plan {
            trace,
            tracker,
            data_size,
            aux_size,
            online: online.to_vec(),
            traced: traced.to_vec(),
            overwrites: request.snapshot,
        }
    }

    fn open(&self, scope: &Scope, child: Option<Pid>) -> Result<Vec<CpuEvents>, Refusal> {
        let mut cpus = Vec::new();
        match scope {
            Scope::Command => self.attach(&mut cpus, child.map(|pid| Tid(pid.0)), false)?,
            Scope::Cpus(_) => self.attach(&mut cpus, None, false)?,
            Scope::Threads(tids) => tids.iter().try_for_each(|&tid| self.attach(&mut cpus, Some(tid), false))?,
            Scope::Processes(pids) => self.attach_processes(&mut cpus, pids)?,
        }
        Ok(cpus)
    }

    /// Goes over the threads until no new one turns up, since one may be born while the others are attached.
    fn attach_processes(&self, cpus: &mut Vec<CpuEvents>, pids: &[Pid]) -> Result<(), Refusal> {
        const MAX_PASSES: usize = 16;
        let mut seen = BTreeSet::new();
        for pass in 0..MAX_PASSES {
            let threads = pids.iter().flat_map(|&pid| synthesize::threads_of(pid));
            let new: Vec<Tid> = threads.filter(|&tid| seen.insert(tid)).collect();
            if new.is_empty() {
                break;
            }
            for tid in new {
                match self.attach(cpus, Some(tid), pass > 0) {
                    Err(Refusal::Open(Errno::ESRCH)) => {}
                    result => result?,
                }
            }
        }
        if cpus.is_empty() { Err(Refusal::Open(Errno::ESRCH)) } else { Ok(()) }
    }

    /// Opens the events of `thread` on every CPU. If it `may_have_inherited` them, EBUSY means that it has.
    fn attach(&self, cpus: &mut Vec<CpuEvents>, thread: Option<Tid>, may_have_inherited: bool) -> Result<(), Refusal> {
        for &cpu in &self.online {
            let is_traced = self.traced.contains(&cpu);
            let trace = match is_traced.then(|| PerfEvent::open(&self.trace, thread, Some(cpu))).transpose() {
                Err(Errno::EBUSY) if may_have_inherited => continue,
                result => result.map_err(Refusal::Open)?,
            };
            let tracker = self.open_tracker(thread, cpu, is_traced).map_err(Refusal::Open)?;
            let index = match cpus.iter().position(|events| events.cpu == cpu) {
                Some(index) => index,
                None => {
                    let rings = Rings::map(
                        trace.as_ref().unwrap_or(&tracker),
                        self.data_size,
                        is_traced.then_some(self.aux_size),
                        self.overwrites,
                    )?;

                    cpus.push(CpuEvents {
                        cpu,
                        rings,
                        traces: Vec::new(),
                        trackers: Vec::new(),
                        kernel_trackers: Vec::new(),
                    });
                    cpus.len() - 1
                }
            };
            let events = &mut cpus[index];
            if let Some(trace) = trace {
                if let Some((_, owner)) = events.traces.first() {
                    trace.share_rings(owner).map_err(Refusal::Open)?;
                }
                tracker.share_rings(events.traces.first().map_or(&trace, |(_, owner)| owner)).map_err(Refusal::Open)?;
                events.traces.push((thread, trace));
            }
            events.trackers.push(tracker);
        }
        Ok(())
    }

    fn open_tracker(&self, thread: Option<Tid>, cpu: Cpu, with_switches: bool) -> nix::Result<PerfEvent> {
        let mut attr = self.tracker;
        attr.set_context_switch(with_switches.into());
        match PerfEvent::open(&attr, thread, Some(cpu)) {
            // Before Linux 5.12, MMAP2 records give an inode and no build-id.
            Err(Errno::EINVAL) => {
                attr.set_build_id(0);
                PerfEvent::open(&attr, thread, Some(cpu))
            }
            outcome => outcome,
        }
    }
}
