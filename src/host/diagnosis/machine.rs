//! Whether there is a trace unit, and a driver for it.

use super::{Case, Finding};
use crate::host::pmu::PMU_PATH;
use crate::pt::config::Term;

const SOFTWARE: &str = "meanwhile `ptscope live --software -- COMMAND` single-steps a command on any machine";

impl Case<'_> {
    pub(super) fn cpu(&self) -> Option<Finding> {
        let fail = |summary: &str, evidence: String, fix: &str| {
            Finding::fail("cpu", summary, evidence, format!("{fix}; {SOFTWARE}"))
        };
        let Some(cpu) = self.host.processor() else {
            return Some(Finding::fail(
                "cpu",
                "/proc is hidden",
                "/proc/cpuinfo cannot be read",
                "sudo mount -t proc proc /proc",
            ));
        };
        let name = format!("{} ({})", cpu.name, cpu.id());
        Some(if cpu.has("intel_pt") || self.host.pmu().is_some() {
            Finding::ok("cpu", "the processor has Intel PT", name)
        } else if !cpu.is_intel() {
            fail(
                "this processor is not Intel's, and only Intel's have Processor Trace",
                name,
                "use an Intel machine, Broadwell (2014) or later",
            )
        } else if cpu.predates_pt() {
            fail(
                "this Intel processor is older than Processor Trace",
                format!("{name} has no intel_pt flag"),
                "use Broadwell (2014), Goldmont (2016) or later",
            )
        } else if cpu.has("hypervisor") {
            fail(
                "this is a virtual machine, and its hypervisor hides Intel PT",
                format!("{name} has the hypervisor flag and no intel_pt flag"),
                "trace on the host or on a bare-metal instance",
            )
        } else {
            fail(
                "this processor does not offer Intel PT, though its generation has it",
                format!("{name} has no intel_pt flag"),
                "enable Processor Trace in the firmware's settings, and take any clearcpuid= off the kernel's command line",
            )
        })
    }

    pub(super) fn pmu(&self) -> Option<Finding> {
        let host = self.host;
        let missing = format!("/{PMU_PATH} does not exist");
        Some(if let Some(pmu) = host.pmu() {
            match host.online_cpus() {
                Some(_) => Finding::ok("pmu", "the kernel drives it", format!("/{PMU_PATH} has type {}", pmu.kind)),
                None => self.hidden_sys("/sys/devices/system/cpu/online cannot be read".into()),
            }
        } else if host.paranoid().is_none() && host.has("proc/sys/kernel") {
            Finding::fail(
                "pmu",
                "this kernel was built without perf events",
                "/proc/sys/kernel/perf_event_paranoid does not exist",
                format!("boot a kernel with CONFIG_PERF_EVENTS; {SOFTWARE}"),
            )
        } else if !host.has("sys/bus/event_source/devices/software") {
            self.hidden_sys(format!("{missing}, nor does the software device that every kernel has"))
        } else {
            Finding::fail(
                "pmu",
                "the processor has Intel PT, but this kernel has no driver for it, or the driver gave up",
                missing,
                format!(
                    "boot Linux 4.2 or later with CONFIG_CPU_SUP_INTEL; if this is one, `sudo dmesg | grep -iE 'intel.?pt|topa'` says why; {SOFTWARE}"
                ),
            )
        })
    }

    fn hidden_sys(&self, evidence: String) -> Finding {
        match self.host.is_container() {
            true => Finding::fail(
                "pmu",
                "this container hides /sys, where the trace unit is found",
                evidence,
                "start the container with `-v /sys:/sys:ro`",
            ),
            false => Finding::fail(
                "pmu",
                "/sys is hidden, so the trace unit cannot be found",
                evidence,
                "sudo mount -t sysfs sysfs /sys",
            ),
        }
    }

    pub(super) fn features(&self) -> Option<Finding> {
        let caps = self.host.pmu()?.caps;
        let supported = Term::ALL.into_iter().filter(|term| term.is_supported(&caps));
        let (periods, flags): (Vec<Term>, Vec<Term>) = supported.partition(|term| !term.valid_values(&caps).is_empty());
        let flags: Vec<&str> = flags.iter().map(|term| term.name).collect();
        let summary = format!("-e takes {}; {} address filters", flags.join(", "), caps.get("num_address_ranges"));
        let periods: Vec<String> =
            periods.iter().map(|term| format!("{} is one of {:?}", term.name, term.valid_values(&caps))).collect();
        let evidence = if periods.is_empty() { "no period can be set".into() } else { periods.join("; ") };
        Some(Finding::ok("features", summary, evidence))
    }
}
