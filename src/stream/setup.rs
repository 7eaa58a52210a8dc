//! What holds for a whole stream.

use serde::{Deserialize, Serialize};

use super::{Ring, Runner, Sideband};
use crate::pt::clock::{Conversion, Rates};
use crate::pt::config::{Config, Filter, Term};
use crate::units::{Cpu, Nanos, Ticks, Tsc};

/// What wrote a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Source {
    /// The processor's trace unit.
    Hardware,
    /// The single-stepper. Its counts are exact, but its times are those of stepping.
    Software,
}

/// Which records say when threads are scheduled.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Switches {
    None,
    /// Only the traced threads' own.
    PerTask,
    CpuWide,
}

/// What holds for a whole stream.
#[derive(Clone, Debug)]
pub struct Setup {
    pub source: Source,
    pub pmu_type: u32,
    pub config: Config,
    /// `None` where the kernel's clock does not follow the time-stamp counter.
    pub conversion: Option<Conversion>,
    pub rates: Rates,
    pub switches: Switches,
    /// False where each ring follows one thread.
    pub per_cpu: bool,
    /// As perf writes it: `GenuineIntel,6,85,4`.
    pub cpu_id: String,
    /// Whether a hypervisor may have taken the CPUs away at any moment, for all that is known.
    pub is_virtual: bool,
    /// What was traced, for people to read.
    pub target: String,
    pub cpus: Cpus,
    pub traces_kernel: bool,
    /// False where side-band records carry no time, so that only their order is known.
    pub has_sideband_times: bool,
    pub mode: TraceMode,
    pub filters: Vec<Filter>,
    /// Whether guests run their hypervisor's own code, at the same addresses.
    pub guest_code: bool,
    /// The function in whose calls alone the flow is wanted.
    pub under: Option<String>,
    /// What `--filter` named. Only our own recordings have that, from after commit 97c5467.
    pub filter_names: Vec<String>,
    /// Whether switch records say if their thread was preempted.
    pub marks_preemptions: bool,
    /// The CPUs of the guests whose side-band is part of the stream.
    pub vcpus: Vec<(Runner, Cpu)>,
}

/// How much of the target's flow the stream is meant to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TraceMode {
    /// All, with a gap wherever the target ran untraced, full rings included.
    Audited,
    /// All, but nothing has checked that.
    Unaudited,
    /// Snapshots or samples, with stretches missing between them.
    Snapshots,
    /// The calls of [`Setup::under`]. The trace unit was paused outside of them.
    Gated,
    /// None: it is a guest's side-band.
    GuestSideband,
}

/// On which CPUs the target was traced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cpus {
    All,
    /// Its threads can also have run where they were not traced.
    Some,
}

impl Setup {
    /// Of user code on hardware of which nothing is known.
    pub fn new(config: Config, target: String) -> Setup {
        Setup {
            source: Source::Hardware,
            // Any number will do that the kernel's fixed types do not use.
            pmu_type: 8,
            config,
            conversion: None,
            rates: Rates::default(),
            switches: Switches::None,
            per_cpu: true,
            cpu_id: String::new(),
            is_virtual: true,
            target,
            cpus: Cpus::All,
            traces_kernel: false,
            has_sideband_times: true,
            mode: TraceMode::Unaudited,
            filters: Vec::new(),
            guest_code: false,
            under: None,
            filter_names: Vec::new(),
            marks_preemptions: false,
            vcpus: Vec::new(),
        }
    }

    /// Whether a processor's `name` has Intel's mark. QEMU's own lacks it, and a file has no other sign of a hypervisor.
    pub fn is_name_of_silicon(name: &[u8]) -> bool {
        memchr::memmem::find(name, b"(R)").is_some()
    }

    /// Whether the records say when the target ran on each ring, and the rings are meant to hold all of that.
    pub fn can_be_audited(&self) -> bool {
        self.source == Source::Hardware
            && self.per_cpu
            && self.switches != Switches::None
            && self.has_sideband_times
            && self.mode == TraceMode::Unaudited
    }

    /// Whether the records say where a thread was whenever the trace does not have it.
    pub fn knows_time_off_cpu(&self) -> bool {
        self.switches != Switches::None && self.cpus == Cpus::All
    }

    /// [`Setup::clock`], if side-band records can be placed in the trace by it.
    pub fn sideband_clock(&self) -> Option<Conversion> {
        self.clock().filter(|_| self.has_sideband_times)
    }

    /// The time between two timing packets, where that is fixed. With `cyc` it is a matter of cycles.
    pub fn resolution(&self) -> Option<Nanos> {
        let clock = self.clock()?;
        if self.config.has(Term::CYC) && self.rates.max_nonturbo_ratio != 0 {
            let cycles = 1 << self.config.get(Term::CYC_THRESH).saturating_sub(1);
            return Some(clock.span(Ticks(cycles)).max(Nanos(1)));
        }
        self.mtc_period().map(|period| clock.span(period))
    }

    pub fn mtc_period(&self) -> Option<Ticks> {
        let (ticks, crystal_ticks) = self.rates.tsc_per_ctc;
        let period = (u64::from(ticks) << self.config.get(Term::MTC_PERIOD)).checked_div(crystal_ticks.into())?;
        (self.config.has(Term::MTC) && period != 0).then_some(Ticks(period))
    }

    /// How times in the trace map to perf's clock, if it has times and they do.
    pub fn clock(&self) -> Option<Conversion> {
        self.conversion.filter(|_| self.config.has(Term::TSC))
    }

    /// The ring on whose CPU or in whose thread `sideband` happened.
    pub fn ring_of(&self, sideband: &Sideband) -> Option<Ring> {
        if self.per_cpu { sideband.cpu.map(Ring::Cpu) } else { Some(Ring::Thread(sideband.thread.tid)) }
    }

    /// `time` as the trace would stamp it; unknown without a [`Setup::sideband_clock`].
    pub fn tsc(&self, time: Nanos) -> Option<Tsc> {
        self.sideband_clock()?.tsc(time)
    }

    /// A time of the trace on perf's clock; unknown without a [`Setup::clock`].
    pub fn nanos(&self, time: impl Into<Option<Tsc>>) -> Option<Nanos> {
        self.clock()?.nanos(time)
    }
}
