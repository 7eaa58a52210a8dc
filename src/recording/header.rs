//! Reads what surrounds the records of a perf.data file: its events and its features.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use perf_event_open_sys::bindings::perf_event_attr;
use rustc_hash::{FxHashMap, FxHashSet};

use super::format::{FEATURE_CPU_COUNT, *};
use crate::stream::bytes::Fields;
use crate::stream::wire::{self, Layout};
use crate::stream::{BuildId, printable};
use crate::units::Cpu;

/// Far more than the events or any one feature of a real file.
const MAX_SECTION: u64 = 64 << 20;

/// Why a file cannot be read at all.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadHeader {
    #[error("is not a perf.data file or a ptscope recording; make one with `ptscope record`")]
    NotPerfData,
    #[error("has to be copied to TMPDIR to be read, which failed ({0}); name the file itself with -i PATH")]
    CannotCopy(io::ErrorKind),
    #[error("has a damaged header; if it was copied, compare it with the original")]
    Damaged,
}

/// The fields of `perf_event_attr` that reading needs.
#[derive(Clone, Copy, Debug)]
pub struct Attr {
    pub kind: u32,
    pub config: u64,
    /// The fields that trail the event's side-band records.
    pub layout: Layout,
    pub sample_type: Layout,
    pub read_format: u64,
    pub branch_sample_type: u64,
    /// How many registers a sample holds of user code, and how many of the interrupted code.
    pub user_registers: u32,
    pub interrupt_registers: u32,
    pub traces_kernel: bool,
    pub is_inherited: bool,
    pub is_enabled_on_exec: bool,
}

impl Attr {
    /// Fields that an older attribute lacks are zero.
    fn decode(bytes: &[u8]) -> Option<Attr> {
        let word = |index: usize| bytes.get(8 * index..).and_then(|rest| Fields(rest).u64());
        let sample_type = Layout(word(3)?);
        let mut flags = perf_event_attr::default();
        flags._bitfield_1.set(0, 64, word(5)?);
        Some(Attr {
            kind: word(0)? as u32,
            config: word(1)?,
            layout: if flags.sample_id_all() != 0 { sample_type } else { Layout(0) },
            sample_type,
            read_format: word(4)?,
            branch_sample_type: word(9).unwrap_or(0),
            user_registers: word(10).unwrap_or(0).count_ones(),
            interrupt_registers: word(12).unwrap_or(0).count_ones(),
            traces_kernel: flags.exclude_kernel() == 0,
            is_inherited: flags.inherit() != 0,
            is_enabled_on_exec: flags.enable_on_exec() != 0,
        })
    }
}

#[derive(Debug, Default)]
pub struct FileHeader {
    /// The events. In the pipe form they come as records, as do the features.
    pub attrs: Vec<Attr>,
    by_id: FxHashMap<u64, usize>,
    /// The CPU of each event id, for samples that do not name theirs.
    pub cpus: FxHashMap<u64, Cpu>,
    /// For each event whose ids have been listed, whether it follows threads and not whole CPUs.
    follows_threads: FxHashMap<usize, bool>,
    /// Where the records are, as far as the file reaches.
    pub data: Range<u64>,
    /// Whether the writer did not get to finish, or the end has been lost since.
    pub is_cut_short: bool,
    pub build_ids: FxHashMap<PathBuf, BuildId>,
    pub cpu_id: String,
    pub cpu_name: Vec<u8>,
    online_cpus: usize,
    pub command_line: Vec<Vec<u8>>,
    pub event_names: Vec<String>,
    pub hostname: Vec<u8>,
    pub os_release: Vec<u8>,
}

impl FileHeader {
    /// The major and the minor number of the kernel that was traced.
    pub fn linux_version(&self) -> Option<(u32, u32)> {
        let mut numbers = str::from_utf8(&self.os_release).ok()?.split(['.', '-']).map(str::parse);
        numbers.next()?.ok().zip(numbers.next()?.ok())
    }

    /// Whether events of the PMU `kind` were opened on some of the online CPUs, and not on all.
    pub fn lacks_cpus(&self, kind: u32) -> bool {
        let is_of_kind = |id: &u64| self.by_id.get(id).is_some_and(|&attr| self.attrs[attr].kind == kind);
        let cpus: FxHashSet<Cpu> = self.cpus.iter().filter(|(id, _)| is_of_kind(id)).map(|(_, &cpu)| cpu).collect();
        (1..self.online_cpus).contains(&cpus.len())
    }

    /// The PT event, and whether it follows threads and not whole CPUs, if the file says.
    pub fn trace_event(&self, pmu_type: u32) -> Option<(&Attr, Option<bool>)> {
        let (index, attr) = self.attrs.iter().enumerate().find(|(_, attr)| attr.kind == pmu_type)?;
        Some((attr, self.follows_threads.get(&index).copied().or(attr.is_enabled_on_exec.then_some(true))))
    }

    pub fn read(file: &File) -> Result<FileHeader, BadHeader> {
        FileHeader::parse(file).filter(|header| !header.attrs.is_empty()).ok_or(BadHeader::Damaged)
    }

    fn parse(file: &File) -> Option<FileHeader> {
        let bytes = section(file, 16, HEADER_SIZE - 16)?;
        let mut fields = Fields(&bytes);
        let entry_size = usize::try_from(fields.u64()?).ok().filter(|&size| size > 16)?;
        let entries = section(file, fields.u64()?, fields.u64()?)?;
        let start = fields.u64()?;
        let size = fields.u64()?;
        let _event_types = fields.take(16)?;
        let features = fields.u64()?;
        let length = file.metadata().ok()?.len();

        let end = start.checked_add(size).filter(|&end| size != 0 && end <= length);
        let mut header = FileHeader {
            data: start.min(length)..end.unwrap_or(length),
            is_cut_short: end.is_none(),
            ..FileHeader::default()
        };
        // Overlapping lists of ids must not multiply the size of a file.
        let mut id_budget = length;
        for entry in entries.chunks_exact(entry_size) {
            let (attr, ids) = entry.split_at(entry_size - 16);
            let mut ids = Fields(ids);
            let ids = section(file, ids.u64()?, ids.u64()?)?;
            id_budget = id_budget.checked_sub(ids.len() as u64)?;
            header.add_attr(attr, &ids)?;
        }
        for (index, bit) in (0..).zip((0..u64::BITS).filter(|bit| features >> bit & 1 != 0)) {
            let body = || {
                let entry = section(file, end? + 16 * index, 16)?;
                let mut entry = Fields(&entry);
                section(file, entry.u64()?, entry.u64()?)
            };
            // The trace can be decoded without any feature, so a damaged one is passed over.
            if bit <= FEATURE_EVENTS
                && let Some(body) = body()
            {
                header.add_feature(bit, &body);
            }
        }
        Some(header)
    }

    pub fn add_attr(&mut self, attr: &[u8], ids: &[u8]) -> Option<()> {
        self.attrs.push(Attr::decode(attr)?);
        self.by_id.extend(ids.chunks_exact(8).filter_map(|id| Some((Fields(id).u64()?, self.attrs.len() - 1))));
        Some(())
    }

    pub fn add_feature(&mut self, bit: u32, body: &[u8]) -> Option<()> {
        let mut fields = Fields(body);
        match bit {
            FEATURE_BUILD_ID => {
                while let Some(header) = wire::Header::read(&mut fields) {
                    self.add_build_id(header, fields.take(header.body_size()?)?);
                }
            }
            FEATURE_HOSTNAME => self.hostname = string(&mut fields)?.to_vec(),
            FEATURE_OS_RELEASE => self.os_release = string(&mut fields)?.to_vec(),
            FEATURE_CPU_COUNT => {
                let _available = fields.u32()?;
                self.online_cpus = fields.u32()? as usize;
            }
            FEATURE_CPU_NAME => self.cpu_name = string(&mut fields)?.to_vec(),
            FEATURE_CPU_ID => self.cpu_id = String::from_utf8_lossy(string(&mut fields)?).into_owned(),
            FEATURE_COMMAND_LINE => {
                let _count = fields.u32()?;
                self.command_line = std::iter::from_fn(|| string(&mut fields).map(<[u8]>::to_vec)).collect();
            }
            FEATURE_EVENTS => {
                let count = fields.u32()?;
                let attr_size = fields.u32()?;
                for _ in 0..count {
                    let _attr = fields.take(attr_size as usize)?;
                    let ids = fields.u32()?;
                    self.event_names.push(printable(string(&mut fields)?));
                    fields.take(8 * ids as usize)?;
                }
            }
            _ => {}
        }
        Some(())
    }

    pub fn add_id_index(&mut self, body: &[u8]) -> Option<()> {
        let mut fields = Fields(body);
        for _ in 0..fields.u64()? {
            let id = fields.u64()?;
            let _index = fields.u64()?;
            let cpu = fields.u64()? as u32;
            let tid = fields.u64()? as u32;
            self.follows_threads.extend(self.by_id.get(&id).map(|&attr| (attr, tid != u32::MAX)));
            if cpu != u32::MAX {
                self.cpus.insert(id, Cpu(cpu));
            }
        }
        Some(())
    }

    pub fn add_build_id(&mut self, header: wire::Header, body: &[u8]) -> Option<()> {
        let mut fields = Fields(body);
        let _pid = fields.u32()?;
        let id = fields.take(BuildId::MAX_LENGTH)?;
        let length = fields.u32()? as u8;
        let id = if header.misc & BUILD_ID_HAS_LENGTH != 0 { id.get(..length.into())? } else { id };
        self.build_ids.insert(OsStr::from_bytes(fields.text()).into(), BuildId::new(id)?);
        Some(())
    }

    /// The event with `id`. The records that perf synthesizes have no id, and belong to the first event.
    pub fn attr(&self, id: Option<u64>) -> Option<&Attr> {
        self.attrs.get(id.and_then(|id| self.by_id.get(&id).copied()).unwrap_or(0))
    }

    /// The layout of the side-band record with `body`.
    pub fn layout(&self, body: &[u8]) -> Option<Layout> {
        Some(self.attr(self.attr(None)?.layout.id(body))?.layout)
    }

    /// Names the events, for the error about a file that has no trace.
    pub fn describe(&self) -> String {
        let by_type =
            || self.attrs.iter().map(|attr| format!("type {} config {:#x}", attr.kind, attr.config)).collect();
        let names: Vec<String> = if self.event_names.is_empty() { by_type() } else { self.event_names.clone() };
        names[..names.len().min(8)].join(", ")
    }
}

fn string<'a>(fields: &mut Fields<'a>) -> Option<&'a [u8]> {
    let length = fields.u32()?;
    Some(Fields(fields.take(length as usize)?).text())
}

fn section(file: &File, offset: u64, size: u64) -> Option<Vec<u8>> {
    if size > MAX_SECTION || offset.checked_add(size)? > file.metadata().ok()?.len() {
        return None;
    }
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
}
