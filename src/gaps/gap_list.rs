//! The list of gaps: words for each loss, and one entry for gaps that repeat.

use rustc_hash::FxHashMap;

use crate::code::Space;
use crate::flow::{Loss, Outage, Timeslice};
use crate::pt::clock::Conversion;
use crate::stream::{Cause, Gap, Map, Unavailable, guest_name, printable_path};
use crate::units::{Cpu, Nanos, Pid};

/// Past this many entries, further gaps are told apart only by their cause.
const MAX_ENTRIES: usize = 1000;
/// Up to this many entries, each pause is listed with its own start and end.
const MAX_SEPARATE_PAUSES: usize = 200;

fn in_uprobes_page() -> Gap {
    Gap::new(
        Cause::MissingCode,
        "the trampoline of a return probe ran, or an instruction under a uprobe that the trace does not name",
        "record again without the uprobe",
    )
}

/// Puts an outage of the flow into words, unless the stream has a gap for it already.
pub fn describe(outage: &Outage, affected: &[Timeslice], conversion: Option<Conversion>) -> Option<Gap> {
    const JITDUMP: &str = "have the JIT compiler write a jitdump file, as `node --perf-prof` does";
    let thread = affected.first().and_then(|timeslice| timeslice.thread.known());
    let guest = guest_name(thread.map(|thread| thread.pid));
    let has_sideband =
        outage.guest.is_some() && affected.first().is_some_and(|timeslice| !timeslice.in_guest.is_empty());
    let gap = match &outage.loss {
        Loss::NoImage(space) if space.is_guest() && thread.is_none() && conversion.is_some() => Gap::new(
            Cause::MissingCode,
            "a guest ran, and the host's records do not say whose; there is no image of its code",
            "if records were lost, record again with a larger --aux-size",
        ),
        Loss::NoImage(_) if has_sideband => Gap::new(
            Cause::MissingCode,
            format!("{guest} ran at a time that its side-band does not cover, or in a process whose code it lacks"),
            "start `ptscope guest` before the host records, and end it afterwards",
        ),
        Loss::Unmapped(page, _) if has_sideband => Gap::new(
            Cause::MissingCode,
            format!("{guest} ran code in the page at {page}, where its side-band has none"),
            "code that had gone before `ptscope guest` could copy it is not known, nor is classic BPF that is loaded later",
        ),
        Loss::NoBytes(path) | Loss::Unusable(path, _) if has_sideband => Gap::new(
            Cause::MissingCode,
            format!("{guest} ran {}, of which its side-band has no usable copy", printable_path(path)),
            "copy all of the guest's directory out; if that was done, the code had gone before it could be copied",
        ),
        Loss::Mismatch(path) if has_sideband => Gap::new(
            Cause::CodeMismatch,
            format!("the code of {} contradicts what {guest} ran", printable_path(path)),
            "the guest has changed that code in memory, as a JIT compiler or a debugger does; record again without",
        ),
        Loss::NoImage(Space::GuestKernel) => Gap::new(
            Cause::MissingCode,
            format!("{guest} ran its kernel, of which there is no image; supply one with --guest or --guest-kernel"),
            "run `ptscope guest -o DIR` in the guest while the host records, copy DIR out, and give --guest DIR",
        ),
        Loss::NoImage(Space::GuestUser) => Gap::new(
            Cause::MissingCode,
            format!("{guest} ran code of which there is no image; supply it with --guest or --guest-code"),
            "for a guest's own programs, run `ptscope guest -o DIR` in it while the host records, and give --guest DIR",
        ),
        Loss::NoImage(_) => Gap::new(
            Cause::MissingCode,
            format!("the kernel ran, and there is no copy of its code ({})", Map::KERNEL),
            "run `sudo ptscope kcore save` before the traced machine reboots, or record with `ptscope record --kernel`",
        ),
        Loss::Unmapped(_, Space::GuestUser) => Gap::new(
            Cause::MissingCode,
            format!("{guest} ran code that is in none of that process's executable files"),
            "--guest-code reads no anonymous or writable memory, and finds functions only at the hypervisor's own addresses",
        ),
        Loss::Unmapped(page, space @ (Space::Kernel | Space::GuestKernel)) => Gap::new(
            Cause::MissingCode,
            format!("{} code ran in the page at {page}, which the copy of the kernel lacks", space.name()),
            "code that is loaded later is captured only by `ptscope record --kernel`, and only if it stays for a moment",
        ),
        Loss::NoBytes(path) if **path == *Map::UPROBES => in_uprobes_page(),
        Loss::NoBytes(path) if **path == *Map::REPLACED => Gap::new(
            Cause::MissingCode,
            "classic BPF was replaced by another program between two looks, so it is not known which of them ran",
            "keep each filter attached, and its place free, for a tenth of a second",
        ),
        Loss::NoBytes(path)
            if path.as_os_str().as_encoded_bytes().contains(&b']') && !path.is_absolute() && **path != *Map::VDSO =>
        {
            Gap::new(
                Cause::MissingCode,
                format!("the code of {} was gone before it could be copied", printable_path(path)),
                "keep modules loaded for a second or more, with their .ko files in /lib/modules or the current directory",
            )
        }
        Loss::Mismatch(path) if outage.guest.is_some() => Gap::new(
            Cause::CodeMismatch,
            format!("the code of {} contradicts what {guest} ran", printable_path(path)),
            "the guest has changed its code, or runs other code at those addresses; save its kernel again, or leave out --guest-code",
        ),
        Loss::StaleSnapshot => Gap::new(
            Cause::CodeMismatch,
            "the trace contradicts the flow in or after a snapshot of anonymous memory (//anon), which the program may have rewritten",
            JITDUMP,
        ),
        Loss::Rewritten(path) => Gap::new(
            Cause::CodeMismatch,
            format!(
                "code in {} changed between two readings or after the last, so it is not known which form ran",
                printable_path(path)
            ),
            if **path == *Map::ANONYMOUS {
                JITDUMP
            } else {
                "make the change while the code is not executable, or before tracing"
            },
        ),
        Loss::Unmapped(page, _) => Gap::new(
            Cause::MissingCode,
            format!("code ran in the page at {page}, where the recording has no mapping"),
            "check for lost side-band records; for a raw trace, supply the code with --map or --elf",
        ),
        Loss::NoBytes(path) if path.as_os_str() == Map::ANONYMOUS => Gap::new(
            Cause::MissingCode,
            "code ran in anonymous memory (//anon), as a JIT compiler's does, and was gone before it could be copied",
            format!("{JITDUMP}; failing that, `-e noretcomp` lets decoding go on at each return from such code"),
        ),
        Loss::NoBytes(path) => Gap::new(
            Cause::MissingCode,
            format!("the code of {} was not found; supply it with --buildid-dir", printable_path(path)),
            Unavailable::NotFound.remedy(),
        ),
        Loss::Unusable(path, why) => {
            let is_other_code =
                matches!(why, Unavailable::WrongBuild | Unavailable::Replaced | Unavailable::Overwritten);
            let cause = if is_other_code { Cause::CodeMismatch } else { Cause::MissingCode };
            Gap::new(cause, format!("{} {why}", printable_path(path)), why.remedy())
        }
        Loss::Mismatch(path) => Gap::new(
            Cause::CodeMismatch,
            format!("the code of {} contradicts the trace", printable_path(path)),
            "record again without breakpoints, probes or anything else that changes code in memory",
        ),
        Loss::UnknownInstruction(path, offset) => Gap::new(
            Cause::UnknownInstruction,
            format!("the bytes at offset {offset} of {} are no instruction that ptscope knows", printable_path(path)),
            "if the file is the one that ran, report those bytes as a bug in ptscope",
        ),
        Loss::Uprobe => in_uprobes_page(),
        Loss::Breakpoint => Gap::new(
            Cause::MissingCode,
            "a debugger stepped an instruction under a breakpoint out of line, at the program's entry point",
            "record again without the breakpoint, or give gdb `set displaced-stepping off`",
        ),
        Loss::MaybeGuest => Gap::new(
            Cause::MissingCode,
            "code ran in a process that holds a virtual machine, and without --kernel it may be the guest's",
            "record with --kernel, which tells a guest from its host",
        ),
        Loss::UnknownThread if outage.guest.is_some() => Gap::new(
            Cause::UnknownThread,
            format!("{guest} switched threads between two timestamps, and the flow does not show when"),
            "record with a lower `mtc_period`",
        ),
        Loss::UnknownThread => Gap::new(
            Cause::UnknownThread,
            "threads took turns between two timestamps, and the flow does not show when; it counts for the thread \
             [unknown] where all of them have the same code",
            "record with --kernel, or with a lower `mtc_period` if the processor has MTC packets",
        ),
        Loss::Ours => Gap::new(
            Cause::Skipped,
            "ptscope's own threads are not decoded, since that would make ever more trace",
            "record with -o and run `ptscope report` to see them",
        ),
        Loss::Overflow => Gap::new(
            Cause::Overflow,
            "the processor made packets faster than it could store them",
            "ask for fewer packets: leave out `cyc` and `noretcomp`, or raise `mtc_period`",
        ),
        Loss::Corrupt => Gap::new(
            Cause::Corrupt,
            "the trace holds bytes that are not packets, or packets that contradict each other",
            "if the file was copied, compare it with the original; otherwise record again",
        ),
        Loss::BufferFull => Gap::buffer_full(),
        Loss::AuditedBufferFull | Loss::Announced => return None,
    };
    let thread = thread.filter(|_| !outage.loss.spans_threads());
    let nanos = |time| conversion.and_then(|conversion| conversion.nanos(time));
    let gap = gap.on(outage.cpu).of(thread).during(nanos(outage.start), nanos(outage.end));
    Some(Gap { count: outage.is_new.into(), ..gap })
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Key {
    cause: Cause,
    cpu: Option<Cpu>,
    pid: Option<Pid>,
    detail: String,
}

#[derive(Debug, Default, PartialEq)]
pub struct GapList {
    entries: Vec<Gap>,
    index: FxHashMap<Key, usize>,
}

impl GapList {
    pub fn add(&mut self, mut gap: Gap) {
        let key_of = |gap: &Gap| Key { cause: gap.cause, cpu: gap.cpu, pid: gap.pid, detail: gap.detail.clone() };
        let mut key = key_of(&gap);
        if std::mem::take(&mut gap.is_continuation) {
            gap.count -= 1;
        } else if gap.cause.is_pause() && gap.count != 0 && self.entries.len() < MAX_SEPARATE_PAUSES {
            self.index.remove(&key);
        }
        if self.entries.len() >= MAX_ENTRIES && !self.index.contains_key(&key) {
            gap = Gap { detail: "more gaps of this cause than can be listed".into(), ..gap.on(None).of(None) };
            key = key_of(&gap);
        }
        let index = *self.index.entry(key).or_insert(self.entries.len());
        let Some(entry) = self.entries.get_mut(index) else { return self.entries.push(gap) };
        let either =
            |a: Option<Nanos>, b: Option<Nanos>, pick: fn(Nanos, Nanos) -> Nanos| a.into_iter().chain(b).reduce(pick);
        entry.tid = entry.tid.filter(|_| entry.tid == gap.tid);
        entry.start_ns = either(entry.start_ns, gap.start_ns, Ord::min);
        entry.end_ns = either(entry.end_ns, gap.end_ns, Ord::max);
        entry.duration_ns = either(entry.duration_ns, gap.duration_ns, |a, b| a + b);
        entry.idle_ns = either(entry.idle_ns, gap.idle_ns, |a, b| a + b);
        entry.count = entry.count.saturating_add(gap.count);
    }

    /// In the form in which another list takes them.
    pub fn entries(&self) -> &[Gap] {
        &self.entries
    }

    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// In order of their start.
    pub fn gaps(&self) -> Vec<Gap> {
        // An entry made only of the continuation of an earlier gap still stands for one.
        let mut gaps: Vec<Gap> = self
            .entries
            .iter()
            .map(|gap| Gap { count: gap.count.max(1), is_continuation: gap.count == 0, ..gap.clone() })
            .collect();
        gaps.sort_by_key(|gap| (gap.start_ns, gap.cpu));
        gaps
    }

    /// Empties the gap list, to add its entries to another.
    pub fn drain(&mut self) -> impl Iterator<Item = Gap> {
        self.index.clear();
        self.entries.drain(..)
    }
}
