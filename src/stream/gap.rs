//! A stretch that was not traced or not decoded.

use std::fmt;
use std::path::Path;

use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use crate::units::{Cpu, Nanos, Pid, Thread, Tid};

/// What to do when the kernel refuses an ioctl on an event that it has let us open.
pub(super) const IOCTL_REMEDY: &str = "see `sudo dmesg` for the security policy that forbids ioctls on perf events";

const DETACHED_REMEDY: &str = "trace whole CPUs, with `sudo ptscope record -a -- COMMAND`";

const GATE_REMEDY: &str = "record again with --no-gate";

/// Why there is a gap.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// VMX was on, and this processor cannot trace under it.
    Vmx,
    /// The kernel flagged a gap for another or an unknown reason, or refused to turn tracing on or off.
    Paused,
    /// ptscope or the user stopped tracing.
    Stopped,
    /// The trace buffer filled.
    BufferFull,
    /// The processor dropped packets.
    Overflow,
    /// Side-band records were lost.
    LostRecords,
    /// There are no bytes for an address that ran.
    MissingCode,
    /// The bytes contradict the trace, or have the wrong build-id.
    CodeMismatch,
    /// The bytes are an instruction that ptscope cannot decode.
    UnknownInstruction,
    /// The trace or the file is damaged or cut short.
    Corrupt,
    /// `live` fell behind.
    Skipped,
    /// The kernel says that the target ran, and there is no trace of it.
    Untraced,
    /// A loop or a recursion ran that makes no packet, so its rounds cannot be counted.
    UncountedLoop,
    /// Threads took turns between two timestamps, so flow is missing from their own counts and stacks.
    UnknownThread,
}

impl Cause {
    /// Whether the trace unit was not running at all.
    pub(crate) fn is_pause(self) -> bool {
        matches!(self, Cause::Vmx | Cause::Paused | Cause::Stopped)
    }

    /// Whether it is a hole in a ring's trace, which has its place in the flow.
    pub(crate) fn is_hole(self) -> bool {
        matches!(self, Cause::BufferFull | Cause::Untraced)
    }

    /// The name in JSON.
    pub fn name(self) -> &'static str {
        match self {
            Cause::Vmx => "vmx",
            Cause::Paused => "paused",
            Cause::Stopped => "stopped",
            Cause::BufferFull => "buffer-full",
            Cause::Overflow => "overflow",
            Cause::LostRecords => "lost-records",
            Cause::MissingCode => "missing-code",
            Cause::CodeMismatch => "code-mismatch",
            Cause::UnknownInstruction => "unknown-instruction",
            Cause::Corrupt => "corrupt",
            Cause::Skipped => "skipped",
            Cause::Untraced => "untraced",
            Cause::UncountedLoop => "uncounted-loop",
            Cause::UnknownThread => "unknown-thread",
        }
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A process that kept VMX on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Holder {
    /// Its id.
    pub pid: Pid,
    /// Its name.
    pub comm: String,
}

/// A stretch that was not traced or not decoded, or several that differ only in time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Gap {
    /// Why it is there.
    pub cause: Cause,
    /// The CPU, unless the trace is per thread or the gap concerns all of them.
    pub cpu: Option<Cpu>,
    /// The process, if the gap concerns only one.
    pub pid: Option<Pid>,
    /// The thread, if the gap concerns only one.
    pub tid: Option<Tid>,
    /// When the first stretch began.
    pub start_ns: Option<Nanos>,
    /// When the last stretch ended.
    pub end_ns: Option<Nanos>,
    /// The length of the stretches, without the time between them.
    pub duration_ns: Option<Nanos>,
    /// For how much of that the CPU was idle, where whole CPUs are traced.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub idle_ns: Option<Nanos>,
    /// How many stretches there were.
    pub count: u64,
    /// The processes that caused it.
    pub holders: Vec<Holder>,
    /// What happened.
    pub detail: String,
    /// What to do about it.
    pub remedy: String,
    /// Whether an earlier report has counted it.
    #[serde(skip)]
    pub(crate) is_continuation: bool,
}

impl Gap {
    pub(crate) fn new(cause: Cause, detail: impl Into<String>, remedy: impl Into<String>) -> Gap {
        Gap {
            cause,
            cpu: None,
            pid: None,
            tid: None,
            start_ns: None,
            end_ns: None,
            duration_ns: None,
            idle_ns: None,
            count: 1,
            holders: Vec::new(),
            detail: detail.into(),
            remedy: remedy.into(),
            is_continuation: false,
        }
    }

    pub(crate) fn paused() -> Gap {
        Gap::new(
            Cause::Paused,
            "the trace unit was off, reason unknown",
            "run `sudo ptscope check` while it lasts; on some processors any hypervisor stops the trace",
        )
    }

    pub(crate) fn stopped_by_user() -> Gap {
        let remedy = "send ptscope SIGUSR1 again to go on, or `enable` through --control";
        Gap::new(Cause::Stopped, "tracing was stopped by the user", remedy)
    }

    pub(crate) fn started_paused() -> Gap {
        Gap::new(Cause::Stopped, "tracing began paused", "leave out --paused to trace from the start")
    }

    pub(crate) fn past_max_size() -> Gap {
        Gap::new(Cause::Stopped, "the recording reached its --max-size", "give a larger one, or use --snapshot")
    }

    /// `processes` is safe to print.
    pub(crate) fn outlived_command(processes: &str) -> Gap {
        Gap::new(
            Cause::Stopped,
            format!("tracing ended after the command, which has left these running: {processes}"),
            "give a --duration that is long enough for them, or attach to them with -p",
        )
    }

    pub(crate) fn stopped_for_snapshot() -> Gap {
        Gap::new(
            Cause::Stopped,
            "tracing was stopped to take a snapshot",
            "a smaller --aux-size makes the stop shorter",
        )
    }

    pub(crate) fn enable_failed(errno: Errno, thread: Option<Tid>) -> Gap {
        let whose = thread.map_or(String::new(), |tid| format!(" of thread {tid}"));
        Gap::new(Cause::Paused, format!("the kernel refused to enable tracing{whose} ({errno})"), IOCTL_REMEDY)
    }

    pub(crate) fn snapshot_not_taken(errno: Errno) -> Gap {
        let detail = format!("the kernel refused to disable tracing ({errno}), so a snapshot lacks this CPU");
        Gap::new(Cause::Paused, detail, IOCTL_REMEDY)
    }

    pub(crate) fn tail_not_published(errno: Errno) -> Gap {
        let detail =
            format!("the kernel refused to disable tracing ({errno}), so the end of the trace could not be read");
        Gap::new(Cause::Paused, detail, IOCTL_REMEDY)
    }

    pub(crate) fn lost_records() -> Gap {
        Gap::new(
            Cause::LostRecords,
            "the kernel dropped side-band records, so mappings and thread switches may be wrong after this",
            "trace fewer processes, or give ptscope more CPU time (run it with `nice -n -10`)",
        )
    }

    pub(crate) fn lost_guest_records(hypervisor: Pid) -> Gap {
        let detail =
            format!("the guest of pid {hypervisor} dropped side-band records, so not all its mappings are known");
        Gap::new(Cause::LostRecords, detail, "give `ptscope guest` more CPU time (run it with `nice -n -10`)")
    }

    pub(crate) fn buffer_full() -> Gap {
        Gap::new(
            Cause::BufferFull,
            "the trace buffer filled before it could be drained",
            "give a larger --aux-size, or write the recording to a faster disk",
        )
    }

    pub(crate) fn untraced() -> Gap {
        Gap::new(
            Cause::Untraced,
            "the target ran while the kernel had its PT event off, reason unknown",
            "record again; if it recurs, run `sudo ptscope check` meanwhile, which names any other user of the trace unit",
        )
    }

    pub(crate) fn hotplugged() -> Gap {
        Gap::new(
            Cause::Untraced,
            "the CPU went offline or came online, and had no PT event for a moment",
            "trace a command or a process instead of whole CPUs, since its events are there from the first instruction",
        )
    }

    /// The process has exec'd the program called `name`.
    pub(crate) fn detached(name: &[u8]) -> Gap {
        let detail = format!(
            "the kernel stopped tracing at the exec of {}, which is setuid, setgid, unreadable or has capabilities",
            super::printable(name)
        );
        Gap::new(Cause::Untraced, detail, DETACHED_REMEDY)
    }

    /// It has no length, since no record tells of those processes. `name` is safe to print.
    pub(crate) fn descendants_of_detached(name: &str) -> Gap {
        let detail =
            format!("no process is traced that comes of the exec of {name}, and it is not known how long they ran");
        Gap::new(Cause::Untraced, detail, DETACHED_REMEDY)
    }

    pub(crate) fn uncounted_loop() -> Gap {
        Gap::new(
            Cause::UncountedLoop,
            "a loop or a recursion ran that has no conditional or indirect branch, so the trace does not say how often",
            "give the loop such a branch, or count it with --software",
        )
    }

    pub(crate) fn ran_without_events() -> Gap {
        let detail = "the command used more CPU time than was traced, as it does when a setuid program runs";
        Gap::new(Cause::Untraced, detail, DETACHED_REMEDY)
    }

    pub(crate) fn exec_behind_gate(pid: Pid, name: &[u8]) -> Gap {
        let detail =
            format!("the gate of --under does not open in {}, which was started later", super::printable(name));
        Gap { pid: Some(pid), ..Gap::new(Cause::Untraced, detail, GATE_REMEDY) }
    }

    pub(crate) fn fork_behind_gate() -> Gap {
        let detail = "a process was forked under the function, and the gate of --under was closed in it";
        Gap::new(Cause::Untraced, detail, GATE_REMEDY)
    }

    pub(crate) fn gate_closed_early() -> Gap {
        let detail =
            "the function came back to itself through one of its callers, so the gate of --under closed within a call";
        Gap::new(Cause::Untraced, detail, GATE_REMEDY)
    }

    pub(crate) fn filter_matched_nothing() -> Gap {
        Gap::new(
            Cause::Untraced,
            "no code within the address filter was traced: it did not run, or the kernel could not match its file, \
             as on overlayfs before Linux 6.18",
            "record without --filter to tell which",
        )
    }

    pub(crate) fn decoded_before_change(pid: Pid, path: &Path) -> Gap {
        let detail = format!("code in {} had changed before `live` saw that it had", super::printable_path(path));
        let remedy = "record with -o and run `ptscope report`, which applies each change at its time";
        Gap { pid: Some(pid), ..Gap::new(Cause::CodeMismatch, detail, remedy) }
    }

    pub(crate) fn made_writable(pid: Pid, path: &Path) -> Gap {
        let detail =
            format!("{} has made its code writable, and what it wrote is not recorded", super::printable_path(path));
        let remedy = "record with ptscope, and have the process go on for a tenth of a second after the change";
        Gap { pid: Some(pid), ..Gap::new(Cause::CodeMismatch, detail, remedy) }
    }

    pub(crate) fn skipped() -> Gap {
        Gap::new(
            Cause::Skipped,
            "trace arrived faster than it could be decoded",
            "give more --jobs, or record with -o and run `ptscope report`, which skips nothing",
        )
    }

    pub(crate) fn unordered() -> Gap {
        Gap::new(
            Cause::Skipped,
            "too much was waiting for a CPU whose trace lagged, so from then on no stack is followed from one CPU to another",
            "select less with --tid or --time",
        )
    }

    pub(crate) fn unsaved() -> Gap {
        Gap::new(
            Cause::Stopped,
            "only the last stretch before each snapshot or sample was kept",
            "give a larger --aux-size to keep more",
        )
    }

    pub(crate) fn before_cut() -> Gap {
        Gap::new(
            Cause::Stopped,
            "only the stretch around a hit, or before the key `w`, was saved",
            "none is needed for the calls within that stretch",
        )
    }

    /// Whether it is what a hit or the key `w` has left out.
    pub(crate) fn is_beside_cut(&self) -> bool {
        self.detail == Gap::before_cut().detail
    }

    /// Whether `--paused`, SIGUSR1 or `--control` has made it.
    pub(crate) fn is_requested_pause(&self) -> bool {
        [Gap::started_paused(), Gap::stopped_by_user()].iter().any(|pause| pause.detail == self.detail)
    }

    /// How much of the target's time it takes.
    pub(crate) fn target_time(&self) -> Option<Nanos> {
        Some(self.duration_ns? - self.idle_ns.unwrap_or_default())
    }

    /// For a gap that comes from a file.
    pub(crate) fn made_printable(mut self) -> Gap {
        let names = self.holders.iter_mut().map(|holder| &mut holder.comm);
        for text in names.chain([&mut self.detail, &mut self.remedy]) {
            *text = super::printable(text.as_bytes());
        }
        self
    }

    pub(crate) fn on(self, cpu: Option<Cpu>) -> Gap {
        Gap { cpu, ..self }
    }

    pub(crate) fn of(self, thread: Option<Thread>) -> Gap {
        Gap { pid: thread.map(|thread| thread.pid), tid: thread.map(|thread| thread.tid), ..self }
    }

    pub(crate) fn during(self, start: Option<Nanos>, end: Option<Nanos>) -> Gap {
        let end = end.map(|end| end.max(start.unwrap_or(end)));
        Gap { start_ns: start, end_ns: end, duration_ns: start.zip(end).map(|(start, end)| end - start), ..self }
    }
}
