//! The kernel's own tracepoints that `--kernel` listens to, and what their samples mean.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::os::unix::fs::MetadataExt;

use perf_event_open_sys::bindings::{self as abi, perf_event_attr};
use rustc_hash::FxHashSet;

use super::synthesize;
use crate::privilege::{self, KernelFile, Request, Tracepoint};
use crate::stream::bytes::Fields;
use crate::stream::{FatalSignal, Record, Sideband, SidebandKind, TaskEvent, printable};
use crate::units::{Thread, Tid};

impl Tracepoint {
    pub const OF_MODULES: [Tracepoint; 2] = [Tracepoint::ModuleLoad, Tracepoint::ModuleFree];
    const OF_THREADS: [Tracepoint; 3] = [Tracepoint::Waking, Tracepoint::Switch, Tracepoint::SignalDeliver];

    /// Has the kernel leave out most of the samples that are of no use.
    pub fn filter(self) -> Option<&'static CStr> {
        match self {
            Tracepoint::Switch => Some(c"prev_pid != 0 && !(prev_state & 255)"),
            Tracepoint::SignalDeliver => Some(c"sa_handler == 0"),
            _ => None,
        }
    }
}

/// Where a tracepoint's raw data has each field, by its name.
#[derive(Clone, Debug)]
struct Format {
    tracepoint: Tracepoint,
    id: u16,
    fields: BTreeMap<String, Field>,
}

#[derive(Clone, Copy, Debug)]
struct Field {
    offset: usize,
    size: usize,
    /// Whether it has only the offset of its value.
    is_indirect: bool,
}

impl Format {
    /// A field's line reads `field:pid_t pid; offset:24; size:4; signed:1;`.
    fn parse(tracepoint: Tracepoint, text: &str) -> Option<Format> {
        let field = |line: &str| {
            let mut values = line.trim().strip_prefix("field:")?.split(';');
            let declaration = values.next()?;
            let mut number = || values.next()?.split_once(':')?.1.parse().ok();
            let field =
                Field { offset: number()?, size: number()?, is_indirect: declaration.starts_with("__data_loc") };
            Some((declaration.rsplit(' ').next()?.split('[').next()?.to_owned(), field))
        };
        let id = text.lines().find_map(|line| line.strip_prefix("ID: ")?.parse().ok())?;
        Some(Format { tracepoint, id, fields: text.lines().filter_map(field).collect() })
    }

    fn number(&self, raw: &[u8], name: &str) -> Option<u64> {
        let Field { offset, size, .. } = *self.fields.get(name)?;
        Some(raw.get(offset..offset + size)?.iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte)))
    }

    fn text<'a>(&self, raw: &'a [u8], name: &str) -> Option<&'a [u8]> {
        let field = self.fields.get(name)?;
        let offset = if field.is_indirect { usize::from(self.number(raw, name)? as u16) } else { field.offset };
        Some(Fields(raw.get(offset..)?).text())
    }

    fn task_event(&self, raw: &[u8], thread: Thread) -> Option<TaskEvent> {
        /// `TRACE_FLAG_HARDIRQ`, `TRACE_FLAG_SOFTIRQ` and `TRACE_FLAG_NMI`.
        const IN_INTERRUPT: u64 = 0x08 | 0x10 | 0x40;
        /// The states of a thread that cannot run. A preempted one has a bit above these, or none.
        const ASLEEP: u64 = 0xff;
        let number = |name| self.number(raw, name);
        match self.tracepoint {
            Tracepoint::Waking => {
                let in_interrupt = number("common_flags")? & IN_INTERRUPT != 0;
                Some(TaskEvent::Woke { woken: Tid(number("pid")? as u32), name: None, in_interrupt })
            }
            Tracepoint::Switch if number("prev_state")? & ASLEEP == 0 && thread.tid != Tid(0) => {
                let name = printable(self.text(raw, "next_comm")?);
                Some(TaskEvent::Preempted { by: Tid(number("next_pid")? as u32), name })
            }
            Tracepoint::SignalDeliver if number("sa_handler")? == libc::SIG_DFL as u64 => {
                FatalSignal::new(number("sig")? as i32, Some(number("code")? as i32)).map(TaskEvent::Crashed)
            }
            _ => None,
        }
    }
}

/// Those that this kernel has, as far as tracefs says.
#[derive(Clone, Debug, Default)]
pub struct Tracepoints {
    formats: Vec<Format>,
    /// The threads that are traced; `None` if all are.
    targets: Option<FxHashSet<Tid>>,
}

impl Tracepoints {
    pub fn read() -> Tracepoints {
        /// `PROC_PID_INIT_INO`. In any other namespace, the scheduler's ids of threads are not ours.
        const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
        let shares_ids = std::fs::metadata("/proc/self/ns/pid").is_ok_and(|file| file.ino() == FIRST_PID_NAMESPACE);
        let format = |tracepoint: Tracepoint| {
            let reply = privilege::ask(&Request::OpenKernelFile(KernelFile::Format(tracepoint)), None).ok()?;
            Format::parse(tracepoint, &reply.into_file().and_then(std::io::read_to_string).ok()?)
        };
        let all = Tracepoint::OF_MODULES.into_iter().chain(Tracepoint::OF_THREADS);
        let usable =
            all.filter(|tracepoint| shares_ids || !matches!(tracepoint, Tracepoint::Waking | Tracepoint::Switch));
        Tracepoints { formats: usable.filter_map(format).collect(), targets: None }
    }

    /// From now on it keeps only what concerns the threads that other records tell of.
    pub fn keep_to_targets(&mut self) {
        self.targets = Some(FxHashSet::default());
    }

    /// Each with its event, which is like `common` in all else.
    pub fn attrs(&self, common: perf_event_attr) -> Vec<(Tracepoint, perf_event_attr)> {
        let sample_type = common.sample_type | u64::from(abi::PERF_SAMPLE_RAW);
        let common = perf_event_attr { type_: abi::PERF_TYPE_TRACEPOINT, sample_type, ..common };
        self.formats
            .iter()
            .map(|format| (format.tracepoint, perf_event_attr { config: format.id.into(), ..common }))
            .collect()
    }

    /// Gives the samples in `round` their meaning, and drops those that are of no use.
    pub fn decode(&mut self, round: &mut Vec<Record>) {
        let mut exited = Vec::new();
        for record in round.iter() {
            let (Record::Sideband(sideband), Some(targets)) = (record, &mut self.targets) else { continue };
            targets.extend(match sideband.kind {
                SidebandKind::Switch { .. } => Some(sideband.thread.tid),
                SidebandKind::Fork { child: thread, .. } | SidebandKind::TraceStart(thread) => Some(thread.tid),
                _ => None,
            });
            if let SidebandKind::Exit(thread) = sideband.kind {
                exited.push(thread.tid);
            }
        }
        let mut names = BTreeMap::new();
        round.retain_mut(|record| {
            let Record::Sideband(Sideband { kind, thread, .. }) = record else { return true };
            let SidebandKind::Tracepoint(raw) = kind else { return true };
            self.meaning(raw, *thread, &mut names).map(|meaning| *kind = meaning).is_some()
        });
        if let Some(targets) = &mut self.targets {
            for tid in exited {
                targets.remove(&tid);
            }
        }
    }

    /// `thread` has caused the sample. `names` keeps those of wakers that have been looked up.
    fn meaning(&self, raw: &[u8], thread: Thread, names: &mut BTreeMap<Tid, Option<String>>) -> Option<SidebandKind> {
        let id = Fields(raw).u16()?;
        let format = self.formats.iter().find(|format| format.id == id)?;
        if Tracepoint::OF_MODULES.contains(&format.tracepoint) {
            let name = format.text(raw, "name")?.to_vec();
            return Some(SidebandKind::Module { name, is_gone: format.tracepoint == Tracepoint::ModuleFree });
        }
        let mut event = format.task_event(raw, thread)?;
        let concerned = if let TaskEvent::Woke { woken, .. } = event { woken } else { thread.tid };
        if self.targets.as_ref().is_some_and(|targets| !targets.contains(&concerned)) {
            return None;
        }
        if let TaskEvent::Woke { name, in_interrupt: false, .. } = &mut event {
            let read = || Some(printable(&synthesize::name_of(thread.tid))).filter(|name| !name.is_empty());
            name.clone_from(names.entry(thread.tid).or_insert_with(read));
        }
        Some(SidebandKind::Task(event.into()))
    }
}
