//! Opens the events that a target needs, with one pair of rings for each CPU.
//!
//! Each thread, or each whole CPU, has two events: the PT event, and a dummy event, its tracker, for side-band
//! records. Those must go on while a full ring keeps the PT event disabled.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use nix::errno::Errno;
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use super::kernel_trackers::KernelTrackers;
use super::probes::{Gate, GateEvents};
use super::request::{Keep, Request};
use super::ring::{PAGE_SIZE, Rings};
use super::sys::PerfEvent;
use super::tracepoints::Tracepoints;
use super::{Scope, filter, guest_clock, synthesize};
use crate::host::{CpuInodes, Host, Pmu, Refusal};
use crate::pt::config::Config;
use crate::stream::wire::Layout;
use crate::stream::{Setup, Switches, TraceMode};
use crate::units::{Cpu, Pid, Tid};

const DEFAULT_AUX_SIZE: usize = 16 << 20;
/// The most that Broadwell allows.
const DEFAULT_SNAPSHOT_SIZE: usize = 4 << 20;
/// The default shrinks to keep all rings within this, as far as [`LARGE_MACHINE_AUX_SIZE`]. It shrinks further only if
/// the kernel refuses.
const MAX_DEFAULT_TOTAL: usize = 512 << 20;
/// A core that writes 1 GB/s fills this in 8 ms. A drain that has to share its CPU can be kept waiting for half of that.
const LARGE_MACHINE_AUX_SIZE: usize = 8 << 20;
const MIN_DEFAULT_AUX_SIZE: usize = 32 << 10;
/// The bounds of a ring of side-band records.
const MIN_DATA_SIZE: usize = 32 << 10;
const MAX_DATA_SIZE: usize = 1 << 20;

/// The events on one CPU.
#[derive(Debug)]
pub struct CpuEvents {
    pub cpu: Cpu,
    pub rings: Rings,
    /// The PT events, with the thread that each follows. Empty on a CPU that is only watched for mappings.
    pub traces: Vec<(Option<Tid>, PerfEvent)>,
    pub trackers: Vec<PerfEvent>,
    /// CPU-wide events that report changes to the kernel's code, wake-ups and signals.
    pub kernel_trackers: Vec<PerfEvent>,
    gates: Vec<GateEvents>,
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
    pub tracepoints: Tracepoints,
    /// For each traced thread, an event that only counts its time on any CPU, and that of its descendants.
    pub clocks: Vec<PerfEvent>,
    pub opener: Opener,
    /// Those of each CPU that was online, from before its events were opened.
    pub cpu_inodes: BTreeMap<Cpu, CpuInodes>,
    pub gate: Option<Gate>,
    pub gate_events: Vec<GateEvents>,
}

/// Opens the CPU-wide events of a CPU that comes online.
#[derive(Debug)]
pub struct Opener {
    plan: Plan,
    scope: Scope,
    filters: Vec<filter::Located>,
    /// `None` unless the kernel is traced.
    kernel: Option<KernelTrackers>,
}

/// The events of a target, as far as they have been opened.
#[derive(Default)]
struct Opened {
    cpus: Vec<CpuEvents>,
    clocks: Vec<PerfEvent>,
}

/// What to open, at one size of ring.
#[derive(Debug)]
struct Plan {
    trace: perf_event_attr,
    tracker: perf_event_attr,
    clock: perf_event_attr,
    data_size: usize,
    aux_size: usize,
    /// The CPUs that get a tracker.
    watched: Vec<Cpu>,
    traced: Vec<Cpu>,
    keep: Keep,
    is_gated: bool,
}

impl PerfEvents {
    /// Everything is left disabled. The error may be a [`Refusal`].
    /// `child` is the launched command, held before its exec.
    pub fn open(request: &Request, child: Option<Pid>, notes: &mut Vec<String>) -> Result<(Setup, PerfEvents)> {
        let host = Host::this_machine();
        let processor = host.processor().unwrap_or_default();
        let pmu =
            if request.keep == Keep::GuestSideband { Pmu::absent() } else { host.pmu().ok_or(Refusal::NoDevice)? };
        let online = host.online_cpus().ok_or(Refusal::NoDevice)?;
        let cpu_inodes = online.iter().map(|&cpu| (cpu, host.cpu_inodes(cpu))).collect();
        let (watched, traced) = match &request.scope {
            Scope::Cpus(Some(cpus)) => {
                if let Some(cpu) = cpus.iter().find(|cpu| !online.contains(cpu)) {
                    bail!("CPU {cpu} is not online; see /sys/devices/system/cpu/online for those that are");
                }
                (online.clone(), cpus.clone())
            }
            Scope::Cpus(None) => (online.clone(), online.clone()),
            // An event that is opened later would not reach the threads that have inherited the others by then.
            _ => {
                let present = host.present_cpus().unwrap_or_else(|| online.clone());
                (present.clone(), present)
            }
        };

        let share = LARGE_MACHINE_AUX_SIZE.max(1 << (MAX_DEFAULT_TOTAL / traced.len()).ilog2());
        let default_size = if request.keep == Keep::Snapshots { DEFAULT_SNAPSHOT_SIZE } else { DEFAULT_AUX_SIZE };
        let mut aux_size = request.aux_size.unwrap_or(default_size.min(share));
        // Locked memory is scarce without privilege, and the side-band gives way before the trace does.
        let mut data_size = aux_size.clamp(128 << 10, MAX_DATA_SIZE);
        let mut gate = request.under.as_ref().filter(|_| !request.is_ungated).map(|under| Gate::plan(request, under));
        let (config, plan, Opened { mut cpus, clocks }) = loop {
            let config = match request.keep == Keep::GuestSideband {
                true => Config::minimal(),
                false => Config::choose(&request.terms, &pmu.caps, aux_size)?,
            };
            let mut plan = Plan::new(request, &pmu, config, (data_size, aux_size), &watched, &traced);
            plan.is_gated = matches!(gate, Some(Ok(_)));
            match plan.open(&request.scope, child) {
                Err(Refusal::Open(errno)) if plan.is_gated => gate = Some(Err(Gate::refusal(errno))),
                Err(Refusal::Map(_)) if data_size > (aux_size / 16).max(MIN_DATA_SIZE) => data_size /= 2,
                Err(Refusal::Map(_)) if request.aux_size.is_none() && aux_size > MIN_DEFAULT_AUX_SIZE => {
                    aux_size /= 2;
                    data_size = (aux_size / 4).clamp(MIN_DATA_SIZE, MAX_DATA_SIZE);
                }
                result => break (config, plan, result?),
            }
        };
        tracing::debug!(
            "opened intel_pt/{config}/ with {aux_size} bytes of trace buffer for each of {} CPUs",
            traced.len()
        );
        notes.extend(gate.as_ref().map(|gate| match gate {
            Ok(_) => "--under pauses the trace unit outside of the function's calls".into(),
            Err(why) => format!("--under traces everything, and leaves out the rest when it decodes, since {why}"),
        }));
        let gate = gate.and_then(Result::ok);
        let mut gate_events: Vec<_> = cpus.iter_mut().flat_map(|events| events.gates.drain(..)).collect();
        gate_events.sort_by_key(|events| events.thread);
        let filters = filter::resolve(request, &pmu.caps, notes)?;
        let ranges = filters.iter().map(|located| located.filter.clone()).collect();
        filter::apply(&filters, cpus.iter().flat_map(|events| &events.traces).map(|(_, trace)| trace))?;
        let tracepoints = if request.kernel { Tracepoints::read() } else { Tracepoints::default() };
        let kernel = request.kernel.then(|| KernelTrackers::new(&tracepoints, &plan.tracker));
        let mut has_module_events = request.kernel;
        if let Some(kernel) = &kernel {
            for events in cpus.iter_mut().filter(|events| online.contains(&events.cpu)) {
                let (trackers, has_modules) = kernel.open(events.cpu, events.ring_owner()).map_err(Refusal::Open)?;
                events.kernel_trackers = trackers;
                has_module_events &= has_modules;
            }
        }
        let opener = Opener { plan, scope: request.scope.clone(), filters, kernel };
        let mut setup = Setup {
            pmu_type: pmu.kind,
            conversion: match request.keep {
                Keep::GuestSideband => guest_clock::conversion(),
                _ => cpus.first().and_then(|events| events.rings.conversion()),
            },
            rates: pmu.rates,
            switches: if matches!(request.scope, Scope::Cpus(_)) { Switches::CpuWide } else { Switches::PerTask },
            cpu_id: processor.id(),
            is_virtual: processor.has("hypervisor") || !Setup::is_name_of_silicon(processor.name.as_bytes()),
            traces_kernel: request.kernel,
            mode: match request.keep {
                Keep::Snapshots => TraceMode::Snapshots,
                Keep::GuestSideband => TraceMode::GuestSideband,
                _ if gate.is_some() => TraceMode::Gated,
                _ => TraceMode::Unaudited,
            },
            filters: ranges,
            guest_code: request.guest_code,
            filter_names: request.filters.clone(),
            marks_preemptions: true,
            ..Setup::new(config, request.describe_target())
        };
        if setup.can_be_audited() {
            setup.mode = TraceMode::Audited;
        }
        Ok((
            setup,
            PerfEvents {
                cpus,
                aux_size,
                has_module_events,
                tracepoints,
                clocks,
                opener,
                cpu_inodes,
                gate,
                gate_events,
            },
        ))
    }
}

impl Opener {
    /// Whether the target is CPUs, not threads.
    pub fn is_cpu_wide(&self) -> bool {
        matches!(self.scope, Scope::Cpus(_))
    }

    pub fn has_cpu_wide_events(&self) -> bool {
        self.is_cpu_wide() || self.kernel.is_some()
    }

    /// Whether everything that runs on `cpu` is to be traced.
    pub fn traces_whole(&self, cpu: Cpu) -> bool {
        matches!(&self.scope, Scope::Cpus(cpus) if cpus.as_ref().is_none_or(|cpus| cpus.contains(&cpu)))
            && self.plan.keep != Keep::GuestSideband
    }

    /// The events and rings of a CPU that has had none. `None` if the target is threads.
    pub fn open_cpu(&self, cpu: Cpu) -> Result<Option<CpuEvents>> {
        if !self.is_cpu_wide() {
            return Ok(None);
        }
        let mut cpus = Vec::new();
        self.plan.attach_on(&mut cpus, None, cpu, self.traces_whole(cpu))?;
        let mut events = cpus.remove(0);
        filter::apply(&self.filters, events.traces.iter().map(|(_, trace)| trace))?;
        events.kernel_trackers = self.reopen_kernel_trackers(cpu, events.ring_owner())?;
        Ok(Some(events))
    }

    /// A PT event for the whole of `cpu` if that is traced, and a tracker. Both write to the rings of `owner`.
    pub fn reopen(&self, cpu: Cpu, owner: &PerfEvent) -> Result<(Option<PerfEvent>, PerfEvent)> {
        let is_traced = self.traces_whole(cpu);
        let trace = is_traced.then(|| PerfEvent::open(&self.plan.trace, None, Some(cpu))).transpose()?;
        let tracker = self.plan.open_tracker(None, cpu, is_traced)?;
        trace.iter().chain([&tracker]).try_for_each(|event| event.share_rings(owner))?;
        filter::apply(&self.filters, trace.iter())?;
        Ok((trace, tracker))
    }

    pub fn reopen_kernel_trackers(&self, cpu: Cpu, owner: &PerfEvent) -> nix::Result<Vec<PerfEvent>> {
        self.kernel.as_ref().map_or(Ok(Vec::new()), |kernel| Ok(kernel.open(cpu, owner)?.0))
    }
}

impl Plan {
    fn new(
        request: &Request,
        pmu: &Pmu,
        config: Config,
        sizes: (usize, usize),
        watched: &[Cpu],
        traced: &[Cpu],
    ) -> Plan {
        let (data_size, aux_size) = sizes;
        let mut common = perf_event_attr { sample_type: Layout::OURS.0, ..Default::default() };
        common.sample_period = 1;
        common.wakeup_watermark = data_size as u32 / 4;
        common.set_watermark(1);
        common.set_sample_id_all(1);
        common.set_exclude_kernel(1);
        common.set_exclude_hv(1);
        common.set_disabled(1);
        if request.keep == Keep::GuestSideband {
            common.set_use_clockid(1);
            common.clockid = guest_clock::EVENT_CLOCK;
        }
        common.set_inherit(matches!(request.scope, Scope::Command | Scope::Processes(_)).into());

        // A flush does not reach inherited events. They publish at the watermark, so a live view needs it low.
        // Retained trace is published when it is cut, but the drain must know how full a ring is.
        let max_watermark = match (request.keep, request.interval) {
            (Keep::Retained, _) => (aux_size / 8).max(PAGE_SIZE),
            (_, Some(_)) => 128 << 10,
            (_, None) => 1 << 20,
        };
        let aux_watermark = (aux_size / 4).clamp(PAGE_SIZE, max_watermark) as u32;
        let mut trace = perf_event_attr { type_: pmu.kind, config: config.0, aux_watermark, ..common };
        trace.set_exclude_kernel((!request.kernel).into());
        trace.set_enable_on_exec((request.scope == Scope::Command && !request.is_paused).into());
        let dummy = abi::PERF_COUNT_SW_DUMMY.into();
        let mut clock = perf_event_attr { type_: abi::PERF_TYPE_SOFTWARE, config: dummy, aux_watermark: 0, ..trace };
        clock.set_enable_on_exec((request.scope == Scope::Command).into());

        let mut tracker = perf_event_attr { type_: abi::PERF_TYPE_SOFTWARE, config: dummy, ..common };
        tracker.set_mmap(1);
        tracker.set_mmap2(1);
        tracker.set_build_id(1);
        tracker.set_comm(1);
        tracker.set_comm_exec(1);
        tracker.set_task(1);
        Plan {
            trace,
            tracker,
            clock,
            data_size,
            aux_size,
            watched: watched.to_vec(),
            traced: if request.keep == Keep::GuestSideband { Vec::new() } else { traced.to_vec() },
            keep: request.keep,
            is_gated: false,
        }
    }

    fn open(&self, scope: &Scope, child: Option<Pid>) -> Result<Opened, Refusal> {
        let mut opened = Opened::default();
        match scope {
            Scope::Command => self.attach(&mut opened, child.map(|pid| Tid(pid.0)), false)?,
            Scope::Cpus(_) => self.attach(&mut opened, None, false)?,
            Scope::Threads(tids) => tids.iter().try_for_each(|&tid| self.attach(&mut opened, Some(tid), false))?,
            Scope::Processes(pids) => self.attach_processes(&mut opened, pids)?,
        }
        Ok(opened)
    }

    /// Goes over the threads until no new one turns up, since one may be born while the others are attached.
    fn attach_processes(&self, opened: &mut Opened, pids: &[Pid]) -> Result<(), Refusal> {
        const MAX_PASSES: usize = 16;
        let mut seen = BTreeSet::new();
        for pass in 0..MAX_PASSES {
            let threads = pids.iter().flat_map(|&pid| synthesize::threads_of(pid));
            let new: Vec<Tid> = threads.filter(|&tid| seen.insert(tid)).collect();
            if new.is_empty() {
                break;
            }
            for tid in new {
                match self.attach(opened, Some(tid), pass > 0) {
                    Err(Refusal::Open(Errno::ESRCH)) => {}
                    result => result?,
                }
            }
        }
        if opened.cpus.is_empty() { Err(Refusal::Open(Errno::ESRCH)) } else { Ok(()) }
    }

    /// Opens the events of `thread` on every CPU. If it `may_have_inherited` them, EBUSY means that it has.
    fn attach(&self, opened: &mut Opened, thread: Option<Tid>, may_have_inherited: bool) -> Result<(), Refusal> {
        let mut has_inherited = false;
        for &cpu in &self.watched {
            match self.attach_on(&mut opened.cpus, thread, cpu, self.traced.contains(&cpu)) {
                Err(Refusal::Open(Errno::EBUSY)) if may_have_inherited => has_inherited = true,
                result => result?,
            }
        }
        // The clock comes last, so a thread that has inherited no PT event has inherited no clock either.
        if thread.is_some() && !has_inherited {
            opened.clocks.push(PerfEvent::open(&self.clock, thread, None).map_err(Refusal::Open)?);
        }
        Ok(())
    }

    fn attach_on(
        &self,
        cpus: &mut Vec<CpuEvents>,
        thread: Option<Tid>,
        cpu: Cpu,
        is_traced: bool,
    ) -> Result<(), Refusal> {
        let attr = if self.is_gated { Gate::closed(self.trace) } else { self.trace };
        let trace = is_traced.then(|| PerfEvent::open(&attr, thread, Some(cpu))).transpose().map_err(Refusal::Open)?;
        let tracker = self.open_tracker(thread, cpu, is_traced).map_err(Refusal::Open)?;
        let index = match cpus.iter().position(|events| events.cpu == cpu) {
            Some(index) => index,
            None => {
                let aux_size = is_traced.then_some(self.aux_size);
                let rings = Rings::map(
                    trace.as_ref().unwrap_or(&tracker),
                    self.data_size,
                    aux_size,
                    self.keep == Keep::Snapshots,
                )?;
                cpus.push(CpuEvents {
                    cpu,
                    rings,
                    traces: Vec::new(),
                    trackers: Vec::new(),
                    kernel_trackers: Vec::new(),
                    gates: Vec::new(),
                });
                cpus.len() - 1
            }
        };
        let events = &mut cpus[index];
        if let Some(trace) = trace {
            if let Some((_, owner)) = events.traces.first() {
                trace.share_rings(owner).map_err(Refusal::Open)?;
            }
            let owner = events.traces.first().map_or(&trace, |(_, owner)| owner);
            tracker.share_rings(owner).map_err(Refusal::Open)?;
            if let Some(thread) = thread.filter(|_| self.is_gated) {
                let gate = GateEvents::open(&trace, owner, thread, cpu, attr.inherit() != 0);
                events.gates.push(gate.map_err(Refusal::Open)?);
            }
            events.traces.push((thread, trace));
        }
        events.trackers.push(tracker);
        Ok(())
    }

    fn open_tracker(&self, thread: Option<Tid>, cpu: Cpu, with_switches: bool) -> nix::Result<PerfEvent> {
        let mut attr = self.tracker;
        attr.set_context_switch((with_switches || self.keep == Keep::GuestSideband).into());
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
