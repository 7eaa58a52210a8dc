//! What a decoder reports.

use super::functions::{MetFunction, MetFunctions};
use super::loss::Outage;
use super::piece::Timeslice;
use super::sums::FunctionSums;
use super::tag::Tag;
use super::tail_call::TailCall;
use crate::code::{CodeSite, Place};
use crate::pt::clock::Stamp;
use crate::pt::scan::{Guest, PsbPeriod};
use crate::units::{Address, Cpu, Thread, Tsc};
use crate::x86::{Class, Mode};

/// How the flow came to the start of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// Tracing or decoding of the thread began again here.
    Resume,
    /// The same for one of several threads, so that nothing carries over from the run before.
    UnknownThread,
    /// By a return that the calls of the previous run do not account for.
    Return,
    /// By an indirect jump into the middle of another function.
    Jump {
        same_object: bool,
    },
    /// By a return or an indirect jump that may have left the stack, since its block has replaced the stack pointer or
    /// the return address.
    StackSwitch {
        is_return: bool,
    },
    /// The flow has simply come to a function in which Go's runtime gives up the running goroutine.
    Yield,
    /// By a return from a system call or an interrupt that the previous run does not account for.
    SystemReturn,
    /// From code that an address filter leaves out.
    Unfiltered,
    /// The kernel has switched to this thread, or a guest to this address space.
    Switch,
    VmEntry,
    VmExit,
}

/// Why tracing went off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pause {
    SystemCall,
    /// An interrupt or a fault.
    Interrupt,
    /// A call or a jump out of an address filter's range.
    Filtered,
    /// A return out of the traced code.
    Return,
    /// For a guest's thread, its host's flow.
    VmExit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelEntryKind {
    SystemCall,
    /// An interrupt or a fault, before the instruction ran.
    Interrupt,
    /// A fault on fetching the instruction that a branch leads to, where nothing is mapped.
    Nowhere,
}

/// How a thread leaves its own code for the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelEntry {
    pub kind: KernelEntryKind,
    /// That of the instruction, or where the branch to nowhere leads.
    pub address: Address,
    /// That of the instruction, or of the branch to nowhere.
    pub place: Place,
}

/// A call that is open when its run ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenCall {
    pub returns_to: Place,
    /// Whether it is a system call or an interrupt.
    pub is_system: bool,
}

/// Who ran, where and when.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WhoAndWhen {
    pub thread: Thread,
    pub cpu: Option<Cpu>,
    pub time: Option<Tsc>,
}

/// Instructions of one function that ran one after the other.
#[derive(Clone, Copy, Debug)]
pub struct Executed<'a> {
    pub who: WhoAndWhen,
    pub address: Address,
    pub place: Place,
    pub bytes: &'a [u8],
    pub mode: Mode,
    /// Whether this is one instruction that the kernel rewrote during the recording.
    pub is_patched: bool,
}

/// One of a guest's own threads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuestThread {
    pub thread: Thread,
    /// The thread before it, if only earlier flow can tell whether the switch has happened.
    pub or_still: Option<Thread>,
}

/// The start of a run: one thread's flow for as long as each return matches a call that was seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Opening {
    pub thread: Thread,
    /// Whether the thread's timeslice before this one was on another ring.
    pub has_moved: bool,
    pub cpu: Option<Cpu>,
    pub guest: Option<Guest>,
    /// `thread` is then that of its vCPU.
    pub guest_thread: Option<GuestThread>,
    pub stamp: Stamp,
    /// The time by which to sort the run among the side-band records. Unlike `stamp`, it never lags behind the switch
    /// to the thread.
    pub order: Tsc,
    pub how: Arrival,
    pub at: Place,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BranchKind {
    Instruction(Class),
    Interrupt,
    Abort,
    VmExit,
    /// Tracing came on.
    Begin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Site {
    pub address: Address,
    pub place: Option<Place>,
}

/// A transfer of control. An end that lies outside the traced code is `None`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    pub kind: BranchKind,
    pub who: WhoAndWhen,
    pub from: Option<Site>,
    pub to: Option<Site>,
}

/// Instructions of the current function, and then a call, a return to the caller or a move to another function.
///
/// While lines are followed, the fast path's own log also has paths among these. No sink sees them.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Transfer {
    /// Those since the transfer before.
    pub instructions: u64,
    /// Where in the PSB period it happened, by which its time can be looked up.
    pub ordinal: u32,
    pub tag: Tag,
}

impl Transfer {
    /// Tells `sink` of it, as the walker would.
    #[inline]
    pub fn tell(self, period: &PsbPeriod, functions: &MetFunctions, sink: &mut (impl Sink + ?Sized)) {
        // The sink's clock moves only when something has run.
        if self.instructions != 0 {
            sink.retire(self.instructions, period.stamp(self.ordinal));
        }
        match self.tag.tail_call() {
            Some(how) => sink.tail(functions[self.tag.function()], how),
            None if self.tag.is_return() => sink.back(),
            None => sink.call(functions[self.tag.function()]),
        }
    }
}

/// What a sink lends to generated code, which then adds the flow up in it and tells the sink nothing.
#[derive(Debug)]
pub struct Summing<'a> {
    pub sums: &'a mut FunctionSums,
    /// The time up to which they have been charged.
    pub clock: &'a mut Stamp,
}

/// One block of a [`Path`].
#[derive(Clone, Copy, Debug)]
pub struct PathSite {
    pub site: CodeSite,
    /// The offset of its last byte.
    pub exit: u32,
    /// How many TNT bits and TIPs the path has used by its end.
    pub packets: u8,
    /// How many blocks of the path come before it.
    pub index: u8,
}

/// Blocks that have run one after the other, in a function whose lines are followed.
#[derive(Clone, Copy, Debug)]
pub struct Path<'a> {
    /// From one to [`Path::MAX_LENGTH`].
    pub sites: &'a [PathSite],
    /// It stands for these sites until the piece ends, or until [`Sink::forget_paths`].
    pub key: u32,
    /// Where in the PSB period it has ended.
    pub ordinal: u32,
}

impl Path<'_> {
    pub const MAX_LENGTH: usize = 8;

    /// Tells `sink` of the sites one by one, as the walker would.
    #[inline]
    pub fn tell(self, period: &PsbPeriod, sink: &mut (impl Sink + ?Sized)) {
        let start = self.ordinal - self.sites.last().map_or(0, |last| u32::from(last.packets));
        for &PathSite { site, exit, packets, .. } in self.sites {
            sink.retire_site(site, CodeSite::call_site(exit), period.stamp(start + u32::from(packets)));
        }
    }
}

/// Receives the flow as runs. Within a run, each `back` undoes one `call`.
pub trait Sink {
    /// Whether `execute`, `branch` and `write` are wanted. Only the walker gives them.
    const LISTS: bool = false;
    /// False for flow that is decoded once more, and must not be counted twice.
    const REPORTS: bool = true;

    fn open(&mut self, _opening: Opening, _function: MetFunction) {}

    /// The current function ran more instructions, and the clock has reached `now`.
    fn retire(&mut self, _instructions: u64, _now: Stamp) {}

    /// Stands for a `retire` in a function whose lines are followed. A call or an interrupt that comes next does so
    /// from `exit`.
    fn retire_site(&mut self, site: CodeSite, _exit: CodeSite, now: Stamp) {
        self.retire(site.instructions.into(), now);
    }

    /// Stands for a `retire_site` for each of its blocks. Only the fast path gives these.
    fn retire_path(&mut self, path: Path<'_>, period: &PsbPeriod) {
        path.tell(period, self);
    }

    /// Stands for a `retire_path` with this `key`, in which the clock stands still and after which no call comes.
    /// False if the sink needs that all the same.
    fn repeat_path(&mut self, _key: u32) -> bool {
        false
    }

    /// From now on, the keys of paths stand for other sites.
    fn forget_paths(&mut self) {}

    /// Comes before the `pause` or the `call` that stands for it.
    fn enter_kernel(&mut self, _kernel_entry: KernelEntry) {}

    fn pause(&mut self, _why: Pause) {}

    /// Tracing was off until `now`, and the run goes on.
    fn resume(&mut self, _now: Stamp) {}

    fn call(&mut self, _callee: MetFunction) {}

    /// The flow passed to another function, or through a pointer to the start of its own, without a call instruction.
    fn tail(&mut self, _to: MetFunction, _how: TailCall) {}

    /// The current function returned to its caller.
    fn back(&mut self) {}

    /// Stands for a `retire` and then a `call`, `tail` or `back`, for each of `transfers`.
    /// Only the fast path gives these.
    fn transfers(&mut self, transfers: &[Transfer], period: &PsbPeriod, functions: &MetFunctions) {
        transfers.iter().for_each(|transfer| transfer.tell(period, functions, self));
    }

    /// Its sums, if all that it would do with the flow of `period` is to add it to those.
    fn summing(&mut self, _period: &PsbPeriod) -> Option<Summing<'_>> {
        None
    }

    /// A frame that is no call: `function` has called into the middle of another, which a tail call then enters.
    fn reenter(&mut self, function: MetFunction) {
        self.call(function);
    }

    /// The run ends. `at` is where the thread should go on, and `calls` are those still open,
    /// outermost first.
    fn close(&mut self, _at: Option<Place>, _calls: impl Iterator<Item = OpenCall>) {}

    /// Comes between runs. `affected` are the timeslices whose flow was lost.
    fn lose(&mut self, _outage: Outage, _affected: &[Timeslice]) {}

    /// An event has struck in a loop that needs no packet, after any number of rounds.
    fn uncounted_loop(&mut self) {}

    fn execute(&mut self, _executed: Executed<'_>) {}

    /// A PTWRITE, with its address if the trace or the code gives it.
    fn write(&mut self, _who: WhoAndWhen, _at: Option<Address>, _value: u64) {}

    fn branch(&mut self, _branch: Branch) {}
}

/// Takes a trial walk, and the part of a piece that has been reported before.
pub(super) struct Discard;

impl Sink for Discard {
    const REPORTS: bool = false;
}
