//! Reads what surrounds the records of a perf.data file: its events and its features.

use std::ffi::OsStr;
use std::fs::File;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use rustc_hash::FxHashMap;

use super::format::*;
use crate::stream::BuildId;
use crate::stream::bytes::Fields;
use crate::stream::wire::{self, Layout};

/// Far more than the events or any one feature of a real file.
const MAX_SECTION: u64 = 64 << 20;

/// Why a file cannot be read at all.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadHeader {
    #[error("is not a perf.data file or a ptscope recording; make one with `ptscope record`")]
    NotPerfData,
    #[error("is in perf's pipe form; turn it into a file with `perf inject -i - -o FILE`")]
    Pipe,
    #[error("has a damaged header; if it was copied, compare it with the original")]
    Damaged,
}

/// The fields of `perf_event_attr` that reading needs. Any size of it has them.
#[derive(Clone, Copy, Debug)]
pub struct Attr {
    pub kind: u32,
    pub config: u64,
    pub layout: Layout,
}

impl Attr {
    fn decode(mut fields: Fields<'_>) -> Option<Attr> {
        let (kind, _size, config, _period) = (fields.u32()?, fields.u32()?, fields.u64()?, fields.u64()?);
        let (sample_type, _read_format, flags) = (fields.u64()?, fields.u64()?, fields.u64()?);
        Some(Attr { kind, config, layout: Layout(if flags & ATTR_SAMPLE_ID_ALL != 0 { sample_type } else { 0 }) })
    }
}

#[derive(Debug, Default)]
pub struct FileHeader {
    /// Not empty.
    pub attrs: Vec<Attr>,
    layouts: FxHashMap<u64, Layout>,
    /// As far as the file reaches.
    pub data: Range<u64>,
    /// Whether the writer did not get to finish, or the end has been lost since.
    pub is_cut_short: bool,
    pub build_ids: FxHashMap<PathBuf, BuildId>,
    pub cpu_id: String,
    pub command_line: Vec<Vec<u8>>,
}

impl FileHeader {
    pub fn read(file: &File) -> Result<FileHeader, BadHeader> {
        let start = section(file, 0, 16).filter(|start| start.starts_with(MAGIC)).ok_or(BadHeader::NotPerfData)?;
        match Fields(&start[MAGIC.len()..]).u64() {
            Some(16) => Err(BadHeader::Pipe),
            _ => FileHeader::parse(file).filter(|header| !header.attrs.is_empty()).ok_or(BadHeader::Damaged),
        }
    }

    fn parse(file: &File) -> Option<FileHeader> {
        let bytes = section(file, 16, HEADER_SIZE - 16)?;
        let mut fields = Fields(&bytes);
        let entry_size = usize::try_from(fields.u64()?).ok().filter(|&size| size > 16)?;
        let entries = section(file, fields.u64()?, fields.u64()?)?;
        let (start, size, length) = (fields.u64()?, fields.u64()?, file.metadata().ok()?.len());
        let features = fields.take(16).and(fields.u64())?;

        let end = start.checked_add(size).filter(|&end| size != 0 && end <= length);
        let mut header = FileHeader {
            data: start.min(length)..end.unwrap_or(length),
            is_cut_short: end.is_none(),
            ..FileHeader::default()
        };
        let mut id_budget = length;
        for entry in entries.chunks_exact(entry_size) {
            let attr = Attr::decode(Fields(entry))?;
            let mut ids = Fields(&entry[entry_size - 16..]);
            let ids = section(file, ids.u64()?, ids.u64()?)?;
            id_budget = id_budget.checked_sub(ids.len() as u64)?;
            header.layouts.extend(ids.chunks_exact(8).filter_map(|id| Some((Fields(id).u64()?, attr.layout))));
            header.attrs.push(attr);
        }
        for (index, bit) in (0..).zip((0..u64::BITS).filter(|bit| features >> bit & 1 != 0)) {
            // The trace can be decoded without any of them.
            let _ = end.and_then(|table| header.read_feature(file, bit, table + 16 * index));
        }
        Some(header)
    }

    fn read_feature(&mut self, file: &File, bit: u32, table_entry: u64) -> Option<()> {
        let body = || {
            let entry = section(file, table_entry, 16)?;
            let mut entry = Fields(&entry);
            section(file, entry.u64()?, entry.u64()?)
        };
        match bit {
            FEATURE_BUILD_ID => {
                let body = body()?;
                let mut entries = Fields(&body);
                while let Some(header) = wire::Header::read(&mut entries) {
                    self.add_build_id(header, entries.take(header.body_size()?)?);
                }
            }
            FEATURE_CPU_ID => self.cpu_id = String::from_utf8_lossy(string(&mut Fields(&body()?))?).into_owned(),
            FEATURE_COMMAND_LINE => {
                let body = body()?;
                let mut fields = Fields(body.get(4..)?);
                self.command_line = std::iter::from_fn(|| string(&mut fields).map(<[u8]>::to_vec)).collect();
            }
            _ => {}
        }
        Some(())
    }

    fn add_build_id(&mut self, header: wire::Header, body: &[u8]) -> Option<()> {
        let mut fields = Fields(body);
        let (_pid, id, length) = (fields.u32()?, fields.take(BuildId::MAX_LENGTH)?, fields.u32()? as u8);
        let id = if header.misc & BUILD_ID_HAS_LENGTH != 0 { id.get(..length.into())? } else { id };
        self.build_ids.insert(OsStr::from_bytes(fields.text()).into(), BuildId::new(id)?);
        Some(())
    }

    /// The layout of the side-band record with `body`. Events whose layouts differ must end them in an id.
    pub fn layout(&self, body: &[u8]) -> Layout {
        let first = self.attrs[0].layout;
        let id = body.last_chunk().filter(|_| first.ends_in_id()).map(|&id| u64::from_le_bytes(id));
        id.and_then(|id| self.layouts.get(&id).copied()).unwrap_or(first)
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
