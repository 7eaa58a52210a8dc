//! What ties a guest's side-band to its host's trace, and how a guest's ids are kept apart from the host's.

use serde::{Deserialize, Serialize};

use super::Whose;
use crate::units::{Cpu, Nanos, Pid, Thread, Tid, Tsc};

/// What a recorder has found out about its machine. Times are on that machine's perf clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "fact")]
pub enum Fact {
    /// At `time_ns`, the clock on the wall showed so long since 1970.
    WallClock { time_ns: Nanos, wall_ns: Nanos },
    /// On a host. It comes again whenever it has changed.
    Vcpu(Vcpu),
    /// In a guest: what the host calls `cpu`.
    ApicId { cpu: Cpu, apic_id: u32 },
    /// In a guest: all its times follow the counter of `cpu`. Without this, each follows that of its own CPU.
    Counter { cpu: Cpu },
    /// In a guest: its side-band is complete from this time on.
    Start { time_ns: Nanos },
    /// The same up to this time.
    End { time_ns: Nanos },
    /// How the launched command has ended.
    Command(CommandEnd),
    /// A kind that a later release added.
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "end")]
pub enum CommandEnd {
    Exited {
        status: i32,
    },
    Killed {
        signal: i32,
    },
    /// Tracing was ended first, and the command was told to end.
    CutShort,
}

/// A virtual CPU, as KVM describes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vcpu {
    pub hypervisor: Pid,
    pub apic_id: u32,
    /// The thread that runs it, if it has run and KVM says.
    pub tid: Option<Tid>,
    #[serde(flatten)]
    pub counter: GuestCounter,
}

/// A guest's time-stamp counter is the host's, times `tsc_ratio` over two to the `tsc_ratio_bits`, plus `tsc_offset`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GuestCounter {
    pub tsc_offset: i64,
    pub tsc_ratio: u64,
    pub tsc_ratio_bits: u8,
}

impl GuestCounter {
    /// What the host's counter showed when the guest's showed `reading`.
    pub fn on_host(self, reading: Tsc) -> Option<Tsc> {
        let scaled = u128::from(reading.get().wrapping_sub(self.tsc_offset as u64));
        let unscaled = (scaled << self.tsc_ratio_bits.min(64)).checked_div(self.tsc_ratio.into())?;
        Tsc::new(unscaled.try_into().ok()?)
    }
}

/// Numbers the guests whose side-band is part of a stream.
///
/// Linux's ids have 22 bits. In the stream, a guest's pids, tids and CPUs have this number above those, so that
/// nothing takes one for the host's or for another guest's. Outputs show them with `own`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Vm(u8);

const ID_BITS: u32 = 22;
/// The highest id stands for a thread that has been reaped.
const ID: u32 = (1 << ID_BITS) - 1;
/// The id is that of a CPU, and stands for its idle task.
const IS_IDLE: u32 = 1 << 29;
const IS_GUEST: u32 = 1 << 30;

impl Vm {
    pub const MAX: usize = 128;

    /// `None` from [`Vm::MAX`] on.
    pub fn new(index: usize) -> Option<Vm> {
        (index < Vm::MAX).then_some(Vm(index as u8))
    }

    fn of(id: u32) -> Option<Vm> {
        (id & !(IS_GUEST - 1) == IS_GUEST).then_some(Vm((id >> ID_BITS) as u8 % Vm::MAX as u8))
    }

    fn mark(self, id: u32) -> u32 {
        IS_GUEST | u32::from(self.0) << ID_BITS | id.min(ID)
    }

    pub fn cpu(self, cpu: Cpu) -> Cpu {
        Cpu(self.mark(cpu.0))
    }

    /// Each `cpu` has an idle task of its own, though they share one id.
    pub fn tid(self, tid: Tid, cpu: Option<Cpu>) -> Tid {
        Tid(if tid == Tid(0) { self.mark(cpu.unwrap_or_default().0) | IS_IDLE } else { self.mark(tid.0) })
    }

    pub fn thread(self, thread: Thread, cpu: Option<Cpu>) -> Thread {
        Thread { pid: Pid(self.mark(thread.pid.0)), tid: self.tid(thread.tid, cpu) }
    }

    /// The pid of its kernel's own code.
    pub fn kernel_pid(self) -> Pid {
        Pid(self.mark(0))
    }
}

fn own(id: u32) -> u32 {
    match Vm::of(id) {
        None => id,
        Some(_) if id & IS_IDLE != 0 => 0,
        Some(_) if id & ID == ID => u32::MAX,
        Some(_) => id & ID,
    }
}

impl Pid {
    /// `None` for one of the host's.
    pub(crate) fn vm(self) -> Option<Vm> {
        Vm::of(self.0)
    }

    /// As its own machine knows it.
    pub(crate) fn own(self) -> Pid {
        Pid(own(self.0))
    }

    /// The kernel that it runs on.
    pub(crate) fn kernel(self) -> Whose {
        self.vm().map_or(Whose::Host, |vm| Whose::Guest(Some(vm.kernel_pid())))
    }
}

impl Tid {
    /// As its own machine knows it.
    pub(crate) fn own(self) -> Tid {
        Tid(own(self.0))
    }
}

impl Thread {
    pub(crate) fn own(self) -> Thread {
        Thread { pid: self.pid.own(), tid: self.tid.own() }
    }
}

/// The host's thread that runs one of a guest's CPUs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Runner {
    Thread(Tid),
    /// Any thread of a hypervisor whose guest has only one CPU.
    Process(Pid),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guests_ids_differ_from_all_others_and_come_back() {
        let [first, last] = [0, Vm::MAX - 1].map(|index| Vm::new(index).unwrap());
        for thread in [Thread::leader(Pid(0)), Thread { pid: Pid(7), tid: Tid(4_000_000) }, Thread::UNKNOWN] {
            let marked = [first, last].map(|vm| vm.thread(thread, Some(Cpu(3))));
            assert_eq!(marked.map(Thread::own), [thread; 2]);
            assert_eq!(marked.map(|marked| marked.pid.vm()), [Some(first), Some(last)]);
            assert_eq!((thread.pid.vm(), thread.own()), (None, thread));
        }
        assert_ne!(first.tid(Tid(0), Some(Cpu(0))), first.tid(Tid(0), Some(Cpu(1))));
    }

    /// The SDM: RDTSC in a guest gives (TSC × multiplier >> 48) + offset.
    #[test]
    fn a_scaled_counter_is_undone() {
        let counter = GuestCounter { tsc_offset: -400, tsc_ratio: 3 << 47, tsc_ratio_bits: 48 };
        assert_eq!(counter.on_host(Tsc::new(1100).unwrap()), Tsc::new(1000));
        assert_eq!(GuestCounter { tsc_ratio: 0, ..counter }.on_host(Tsc::EARLIEST), None);
    }
}
