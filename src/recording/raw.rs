//! Reads a bare trace, with code that the user supplies, as a stream.

use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};

use super::input::InputFile;
use crate::code::{Extent, Headers, find_debug_file, identify, open_regular};
use crate::pt::packet::PSB;
use crate::pt::sync::{PsbPlus, find_psb};
use crate::stream::{Cause, Chunk, Code, Gap, Joint, Map, Memory, Record, Ring, Sideband, SidebandKind, Unavailable};
use crate::units::{Address, FileOffset, ObjectAddress, Thread, TraceOffset};

const CHUNK_SIZE: u64 = 1 << 20;

/// Code that a raw trace ran.
#[derive(Clone, Debug)]
pub enum Supplied {
    /// A range of any file.
    Map { path: PathBuf, offset: FileOffset, size: u64, start: Address },
    /// An ELF file's executable segments, moved so that its first segment of any kind lies at `base`.
    Elf { path: PathBuf, base: Option<Address> },
}

impl Supplied {
    /// A mapping for each range of the code.
    fn records(&self) -> Result<Vec<Record>> {
        let (Supplied::Map { path, .. } | Supplied::Elf { path, .. }) = self;
        let name = path.display();
        let file = open_regular(path).map_err(|why| match why {
            Unavailable::NotFound => anyhow!("{name} is not a file that can be read; check its name"),
            _ => anyhow!("{name} {why}; {}", why.remedy()),
        })?;
        let headers = Headers::read(&file);
        let mut extents = Vec::new();
        let mut is_elf = true;
        match *self {
            Supplied::Elf { base, .. } => {
                let headers = headers.with_context(|| format!("{name} is not an ELF file; map its code with --map"))?;
                ensure!(!headers.segments.is_empty(), "{name} has no executable segment; map its code with --map");
                let shift = base.map_or(0, |base| base.0.wrapping_sub(headers.lowest.0));
                let moved = |extent: &Extent| Extent {
                    address: ObjectAddress(extent.address.0.wrapping_add(shift)),
                    ..*extent
                };
                extents.extend(headers.segments.iter().map(moved));
            }
            Supplied::Map { offset, size, start, .. } => {
                let left = file.metadata()?.len().checked_sub(offset.0).filter(|&left| left != 0);
                let size = size.min(left.with_context(|| {
                    format!("{name} ends before offset {offset}; check --map FILE:OFFSET:SIZE:VADDR")
                })?);
                let overlaps = |code: &Extent| {
                    code.offset.0 < offset.0 + size && offset.0 < code.offset.0.saturating_add(code.size)
                };
                is_elf = headers.is_some_and(|headers| headers.segments.iter().any(overlaps));
                extents.push(Extent { offset, address: ObjectAddress(start.0), size });
            }
        }
        let code = match identify(&file).ok().filter(|_| is_elf) {
            Some(id) => {
                let debug = find_debug_file(&file, &std::path::absolute(path)?, &["/".into()]);
                let debug = debug.map_err(|why| anyhow!("the debug file of {name} {why}; {}", why.remedy()))?;
                Code::of_elf(id, path, file.into(), debug.map(|debug| debug.file.into()))
            }
            None => {
                let bytes = extents[0].read(&file).with_context(|| format!("cannot read {name}"))?;
                extents[0].offset = FileOffset(0);
                Code::of_memory(path.clone(), Memory::of(bytes))
            }
        };
        let map = |extent: &Extent| Map {
            offset: extent.offset,
            ..Map::of(&code, Thread::UNKNOWN, Address(extent.address.0), extent.size)
        };
        let record = |map: Map| Record::Sideband(Sideband::existing(Thread::UNKNOWN, SidebandKind::Map(map.into())));
        Ok(extents.iter().map(map).map(record).collect())
    }
}

/// The records that come before the trace.
pub fn mappings(code: &[Supplied]) -> Result<Vec<Record>> {
    let mut records: Vec<Record> = code.iter().map(Supplied::records).collect::<Result<Vec<_>>>()?.concat();
    records.push(Record::Sideband(Sideband::existing(Thread::UNKNOWN, SidebandKind::TraceStart(Thread::UNKNOWN))));
    Ok(records)
}

/// The trace from its first PSB on, since a copy of a ring may start anywhere.
pub fn read(path: &Path, file: InputFile) -> Result<impl Iterator<Item = Record> + Send + use<>> {
    let mut trace = RawTrace { input: BufReader::new(file), bytes: Vec::new(), offset: 0, failure: None };
    trace.skip_to_psb(path)?;
    Ok(trace.flat_map(|record| [record, Record::Round]))
}

/// Yields the trace in chunks, and then a gap if it could not be read to its end.
struct RawTrace {
    input: BufReader<InputFile>,
    /// What has been read and not yet passed on. It is empty only at the end.
    bytes: Vec<u8>,
    /// Where `bytes` starts in the file.
    offset: u64,
    failure: Option<io::Error>,
}

impl RawTrace {
    fn read_more(&mut self) -> io::Result<usize> {
        (&mut self.input).take(CHUNK_SIZE).read_to_end(&mut self.bytes)
    }

    fn skip_to_psb(&mut self, path: &Path) -> Result<()> {
        let name = path.display();
        loop {
            let read = self.read_more().with_context(|| format!("cannot read {name}"))?;
            ensure!(!self.bytes.starts_with(super::format::MAGIC), "{name} is a perf.data file; name it with -i");
            let start = find_psb(&self.bytes);
            // Without a whole PSB, the last bytes may still be the start of one.
            let skipped = start.unwrap_or(self.bytes.len().saturating_sub(PSB.len()));
            self.bytes.drain(..skipped);
            self.offset += skipped as u64;
            if start.is_some() {
                return Ok(());
            }
            ensure!(
                read != 0,
                "{name} holds no PSB packet to start from, so it is no Intel PT trace or too short a one"
            );
        }
    }
}

impl Iterator for RawTrace {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        if self.bytes.is_empty() {
            let detail = format!("the trace could not be read to its end: {}", self.failure.take()?);
            return Some(Record::Gap(Gap::new(Cause::Corrupt, detail, "copy it again")));
        }
        let has_more = self.read_more().and_then(|_| Ok(!self.input.fill_buf()?.is_empty()));
        let length = if matches!(has_more, Ok(true)) {
            // Cut at the last PSB if there is one, since a cut elsewhere could part a branch from its TIP.
            let last_psb = PsbPlus::backwards(&self.bytes).next().map(|psb| psb.start);
            last_psb.filter(|&start| start != 0).unwrap_or(self.bytes.len() - 1)
        } else {
            self.bytes.len()
        };
        self.failure = has_more.err();
        let chunk = Chunk {
            ring: Ring::Thread(Thread::UNKNOWN.tid),
            offset: TraceOffset(self.offset),
            reference: None,
            bytes: self.bytes.drain(..length).collect(),
            joint: Joint::Continues,
            in_file: Some(FileOffset(self.offset)),
        };
        self.offset += length as u64;
        Some(Record::Trace(chunk))
    }
}
