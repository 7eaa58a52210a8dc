//! Quantities that must not be mixed up, each with a type of its own.

use std::fmt;
use std::num::NonZeroU64;
use std::ops::{Add, AddAssign, Sub};

use serde::{Deserialize, Serialize};

macro_rules! unit {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&format!($format, self.0))
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

unit! {
    /// An address in a running program.
    Address(u64), "{:#x}"
}
unit! {
    /// An address as an object's headers and symbols give it, before loading moves it.
    ObjectAddress(u64), "{:#x}"
}
unit! {
    /// A position in a file.
    FileOffset(u64), "{:#x}"
}
unit! {
    /// A position in the endless stream of bytes that passes through one trace buffer.
    TraceOffset(u64), "{:#x}"
}
unit! {
    /// A span of time-stamp counter ticks.
    Ticks(u64), "{}"
}
unit! {
    /// A time on perf's clock, or a span of it, in nanoseconds.
    Nanos(u64), "{}"
}
unit! {
    /// How many instructions of one thread the trace has before this one.
    InstructionNumber(u64), "{}"
}
unit! {
    /// A process id.
    Pid(u32), "{}"
}
unit! {
    /// A thread id.
    Tid(u32), "{}"
}
unit! {
    /// A CPU, as the kernel numbers them.
    Cpu(u32), "{}"
}

/// A reading of the time-stamp counter. A time that may be unknown is an `Option<Tsc>`, which is no larger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[repr(transparent)]
pub struct Tsc(NonZeroU64);

/// A thread and the process it belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Thread {
    /// The process.
    pub pid: Pid,
    /// The thread.
    pub tid: Tid,
}

impl Thread {
    /// Stands in where the records do not say what ran.
    pub(crate) const UNKNOWN: Thread = Thread { pid: Pid(u32::MAX), tid: Tid(u32::MAX) };

    /// The first thread of `pid`.
    pub(crate) fn leader(pid: Pid) -> Thread {
        Thread { pid, tid: Tid(pid.0) }
    }

    pub(crate) fn known(self) -> Option<Thread> {
        (self.tid != Thread::UNKNOWN.tid).then_some(self)
    }
}

impl Address {
    /// Whether it lies in the upper half, which is the kernel's.
    pub(crate) fn is_kernel(self) -> bool {
        self.0 >> 63 != 0
    }

    /// Wraps as the processor does.
    pub(crate) fn plus(self, bytes: u64) -> Address {
        Address(self.0.wrapping_add(bytes))
    }
}

impl InstructionNumber {
    pub(crate) fn plus(self, instructions: u64) -> InstructionNumber {
        InstructionNumber(self.0.saturating_add(instructions))
    }

    pub(crate) fn since(self, earlier: InstructionNumber) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

impl AddAssign for Nanos {
    fn add_assign(&mut self, more: Nanos) {
        *self = *self + more;
    }
}

impl Tsc {
    /// The bound of a span that is open at its start.
    pub const EARLIEST: Tsc = Tsc(NonZeroU64::MIN);
    /// The bound of a span that is open at its end.
    pub const NEVER: Tsc = Tsc(NonZeroU64::MAX);
    pub const ALWAYS: std::ops::Range<Tsc> = Tsc::EARLIEST..Tsc::NEVER;

    /// `None` for zero, which is how files and packets say that there is no reading.
    #[inline]
    pub fn new(reading: u64) -> Option<Tsc> {
        NonZeroU64::new(reading).map(Tsc)
    }

    #[inline]
    pub fn get(self) -> u64 {
        self.0.get()
    }

    pub fn saturating_add(self, Ticks(more): Ticks) -> Tsc {
        Tsc(self.0.saturating_add(more))
    }

    /// The tick before this one, if there is any.
    pub fn just_before(self) -> Tsc {
        Tsc::order(Tsc::new(self.get() - 1))
    }

    /// Undoes [`Tsc::new`].
    #[inline]
    pub fn bits(time: Option<Tsc>) -> u64 {
        time.map_or(0, Tsc::get)
    }

    /// Where `time` sorts: what comes before a trace's first timestamp comes before everything.
    #[inline]
    pub fn order(time: Option<Tsc>) -> Tsc {
        time.unwrap_or(Tsc::EARLIEST)
    }
}

impl Ticks {
    /// `None` unless both times are known.
    #[inline]
    pub fn between(start: Option<Tsc>, end: Option<Tsc>) -> Option<Ticks> {
        Some(end? - start?)
    }

    /// How long two spans have in common.
    #[inline]
    pub fn shared(a: &std::ops::Range<Tsc>, b: &std::ops::Range<Tsc>) -> Ticks {
        a.end.min(b.end) - a.start.max(b.start)
    }
}

impl Nanos {
    pub(crate) const NEVER: Nanos = Nanos(u64::MAX);
}

impl From<std::time::Duration> for Nanos {
    fn from(duration: std::time::Duration) -> Nanos {
        Nanos(duration.as_nanos().try_into().unwrap_or(u64::MAX))
    }
}

// Times come from files, so their arithmetic saturates instead of overflowing.

impl Sub for Tsc {
    type Output = Ticks;

    fn sub(self, earlier: Tsc) -> Ticks {
        Ticks(self.get().saturating_sub(earlier.get()))
    }
}

impl Add for Ticks {
    type Output = Ticks;

    fn add(self, more: Ticks) -> Ticks {
        Ticks(self.0.saturating_add(more.0))
    }
}

impl Sub for Ticks {
    type Output = Ticks;

    fn sub(self, less: Ticks) -> Ticks {
        Ticks(self.0.saturating_sub(less.0))
    }
}

impl AddAssign for Ticks {
    fn add_assign(&mut self, more: Ticks) {
        self.0 = self.0.saturating_add(more.0);
    }
}

impl Add for Nanos {
    type Output = Nanos;

    fn add(self, more: Nanos) -> Nanos {
        Nanos(self.0.saturating_add(more.0))
    }
}

impl Sub for Nanos {
    type Output = Nanos;

    fn sub(self, earlier: Nanos) -> Nanos {
        Nanos(self.0.saturating_sub(earlier.0))
    }
}

/// Seconds are read digit by digit, since a float cannot hold a long uptime to the nanosecond.
pub(crate) fn parse_seconds(text: &str) -> Option<Nanos> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    format!("{whole}{fraction:0<9}").parse().ok().filter(|_| fraction.len() <= 9).map(Nanos)
}

/// Reads a number as the command line and perf's terms write them: decimal, or hexadecimal after `0x`.
pub(crate) fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}
